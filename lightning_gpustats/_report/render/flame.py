"""The page's flame graphs: the sampled stacks as one tree of boxes for the training thread, and one for the workers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import SampledStack
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.lines import every_priced_stack, idle_shares, is_wait_for_gpu, name_of

#: Boxes under this share of their graph are too small to see, and are merged.
_LEAST_SHARE = 0.004
#: The sampler stores fewer, so this only guards against a damaged file.
_MOST_FRAMES = 32

_ROOTS = {"main": "Training thread", "worker": "Loader's workers"}
_EVENTS = {"collection": "garbage collection", "anomaly": "anomaly detection", "workers": "waiting for the workers"}


@dataclass
class Box:
    label: str
    #: The CSS class: "group", "frame", "call" or "event".
    kind: str
    #: The box's time by what it cost, which is also a CSS class: the device "waited", or it was "hidden" behind the
    #: device's work, or that is "unmeasured".
    parts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The times of the stacks that end in this box.
    own: list[dict[str, float]] = field(default_factory=list)
    children: dict[object, "Box"] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    def add(self, parts: dict[str, float]) -> None:
        for part, seconds in parts.items():
            self.parts[part] += seconds

    def descendants(self) -> Iterator["Box"]:
        for child in self.children.values():
            yield child
            yield from child.descendants()

    def merge_small(self, least_s: float) -> None:
        """Leave children that fill this box: the longest first, then the small ones as one, then its own time."""
        if not self.children:
            return
        children = sorted(self.children.values(), key=lambda child: -child.seconds)
        small, own = Box("smaller parts", "group"), Box("other" if self.kind == "group" else "itself", "group")
        for parts in self.own:
            own.add(parts)
        shown = [child for child in children if child.seconds > least_s]
        for child in children[len(shown) :]:
            small.add(child.parts)
        for child in shown:
            child.merge_small(least_s)
        self.children = dict(enumerate(box for box in (*shown, small, own) if box.seconds))


def flame_graphs(run: Run, most_boxes: int) -> dict[str, Box]:
    """By process. The workers have a graph of their own, since they run at the same time as the training thread."""
    roots = {process: Box(label, "group") for process, label in _ROOTS.items()}
    prices = {id(stack): seconds for stack, seconds in every_priced_stack(run)}
    measured, extra = idle_shares(run), _extra_shares(run)
    for stack in run.stacks:
        waited = prices.get(id(stack))
        if waited is None or stack.bucket not in measured:
            parts = {"unmeasured": stack.seconds * extra.get(stack.bucket, 1.0)}
        elif run.is_on_gpu or stack.process == "worker":
            parts = {"waited": waited, "hidden": max(0.0, stack.seconds - waited)}
        else:
            parts = {"waited": waited}
        box = roots[stack.process]
        box.add(parts)
        for key, label, kind in _levels(run, stack):
            box = box.children.setdefault(key, Box(label, kind))
            box.add(parts)
        box.own.append(parts)
    for root in roots.values():
        too_many = sorted((box.seconds for box in root.descendants()), reverse=True)[most_boxes:]
        root.merge_small(max([_LEAST_SHARE * root.seconds, *too_many]))
    return {process: root for process, root in roots.items() if root.seconds}


def _extra_shares(run: Run) -> dict[Bucket, float]:
    """These buckets have all the samples of a slowed batch, but the time budget gives them only its extra time."""
    shares: dict[Bucket, float] = {}
    for bucket in ("startup", "compilation", "monitoring"):
        if run.time_budget and (sampled_s := sum(stack.seconds for stack in run.stacks if stack.bucket == bucket)):
            shares[bucket] = min(1.0, run.time_budget.seconds[bucket] / sampled_s)
    return shares


def _levels(run: Run, stack: SampledStack) -> list[tuple[object, str, str]]:
    """The key, label and kind of each of the stack's boxes. Files of one name in two folders have different keys."""
    event = "waiting for the GPU" if is_wait_for_gpu(run, stack) else _EVENTS.get(stack.doing, "")
    levels: list[tuple[object, str, str]] = [(stack.bucket, stack.bucket, "group")]
    levels += [("thread", "waiting for another thread", "event")] * (stack.doing == "thread")
    levels += [(frame, name_of(frame), "frame") for frame in stack.frames[-_MOST_FRAMES:]]
    return levels + [(label, label, kind) for label, kind in [(stack.inside, "call"), (event, "event")] if label]
