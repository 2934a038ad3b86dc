"""What the time tracer, the explanation of a trace and the report share."""

from typing import Literal, get_args

#: Where work of two kinds overlaps, the earlier in this list has the time.
TimeKind = Literal["products", "attention", "other_kernels", "communication", "copies", "idle"]
TIME_KINDS: tuple[TimeKind, ...] = get_args(TimeKind)

#: The ranges that the time tracer adds to a trace. The first is torch's own name, which other tools know.
STEP_MARK = "ProfilerStep#"
MODULE_MARK = "module: "

#: These stand for a module's name where work belongs to none.
OPTIMIZER = "(optimizer)"
BETWEEN_STEPS = "(between steps)"
COMPILED = "(compiled code)"
COMMUNICATION = "(communication)"
EARLIER = "(launched before the trace)"
OUTSIDE_MODULES = "(outside modules)"
