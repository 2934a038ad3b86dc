"""Follows what stays allocated between steps, to tell whether it had been growing when memory ran out."""

from itertools import pairwise

_MOST_SAMPLES = 64
_LONGEST_GAP = 128


class Baseline:
    """Allocated memory as one stage's steps start. The samples thin out over time."""

    def __init__(self) -> None:
        self._due_step = self._entered_at = 0
        self._samples: list[tuple[int, int]] = []
        #: Whether the last sample is there only because it is the latest.
        self._replaces_last = False

    def enter(self, step: int) -> None:
        """The stage starts or resumes with this step."""
        self._due_step = self._entered_at = step
        self._replaces_last = False

    def add(self, step: int, allocated: int) -> None:
        if self._replaces_last:
            self._samples.pop()
        elif len(self._samples) >= _MOST_SAMPLES:
            del self._samples[1::2]
        self._samples.append((step, allocated))
        self._replaces_last = step < self._due_step
        if not self._replaces_last:
            self._due_step = step + min(_LONGEST_GAP, 1 + (step - self._entered_at) // 8)

    def growth(self) -> tuple[int, int]:
        """Bytes gained, and the steps that it took. Zeros for a single jump, such as unfreezing a backbone."""
        sizes = [allocated for _, allocated in self._samples]
        if len(sizes) < 3:
            return 0, 0
        gained = sizes[-1] - sizes[0]
        changes = [later - earlier for earlier, later in pairwise(sizes)]
        # A varying batch goes down about as much as up.
        is_steady = gained > 0 and max(changes) < 0.9 * gained and sum(map(abs, changes)) < 2 * gained
        return (gained, self._samples[-1][0] - self._samples[0][0]) if is_steady else (0, 0)

    def still_holds_its_growth(self, allocated: int) -> bool:
        gained, _ = self.growth()
        return gained > 0 and allocated > self._samples[-1][1] - gained / 2


class Baselines:
    """One for each stage. What validation has kept still counts when training, or the next validation, runs out."""

    def __init__(self) -> None:
        self._by_stage = {"train": Baseline()}
        self._stage: str | None = None

    def step_started(self, stage: str, step: int, allocated: int) -> None:
        """Each stage counts its steps from one."""
        if stage == "train" and step == 1:
            return  # The first step creates the optimizer's state, which is not growth.
        if stage != self._stage:
            self._stage = stage
            self._by_stage = {
                name: baseline
                for name, baseline in self._by_stage.items()
                if name == "train" or baseline.still_holds_its_growth(allocated)
            }
            self._by_stage.setdefault(stage, Baseline()).enter(step)
        self._by_stage[stage].add(step, allocated)

    def growth_of(self, *, at_least: float) -> tuple[str, int, int] | None:
        """The first stage that gained so many bytes, with the bytes and the steps. Training's covers whole epochs."""
        growths = ((stage, *baseline.growth()) for stage, baseline in self._by_stage.items())
        return next((growth for growth in growths if growth[1] >= at_least), None)
