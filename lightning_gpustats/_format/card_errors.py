"""The errors that a card can report, in the words that the warning and the report both use."""

from typing import Literal, NamedTuple

from lightning_gpustats._format.schema import CardErrorKind

Blame = Literal["card", "unclear", "program", "nobody"]

# These follow the two "resolution" columns of NVIDIA's Xid catalogue, as leptonai/gpud copied it in October 2025.
_XIDS_BY_BLAME: dict[Blame, set[int]] = {
    # The card must be reset or looked at, or its memory had an uncorrected error. 109 is left out although the
    # catalogue asks for a reset, since programs cause it too.
    "card": {46, 48, 54, 62, 64, 74, 79, 94, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158, 171, 172},
    # The program must be checked. 43 and 45 only report that a program's work was ended.
    "program": {11, 13, 25, 31, 32, 43, 45, 69, 80},
    # Nothing need be done. 154 only comments on another Xid, and 162 to 165 are notices about power smoothing.
    "nobody": {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 154, 157, 160, 161}
    | {162, 163, 164, 165},
}
_MEANINGS = {
    8: "the card stopped processing",
    11: "a program sent invalid commands",
    13: "a kernel raised an exception",
    25: "a program sent invalid commands",
    31: "a kernel used an illegal address",
    32: "a program sent invalid commands",
    43: "a program's work was stopped after a fault",
    45: "a program's work was cleaned up",
    48: "a double-bit memory error",
    62: "a microcontroller halted",
    63: "faulty memory was retired",
    64: "faulty memory could not be retired",
    68: "the video decoder raised an exception",
    74: "an NVLink error",
    79: "the card fell off the bus",
    92: "many single-bit memory errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    119: "the card's system processor timed out",
    120: "the card's system processor failed",
    140: "a memory error that could not be recovered",
}


class CardError(NamedTuple):
    #: The CUDA index.
    card: int
    kind: CardErrorKind
    xid: int | None = None

    @property
    def blame(self) -> Blame:
        """Who is at fault. "unclear" if the Xid is unknown, or the catalogue asks for a restart or for more details."""
        if self.kind != "xid":
            return "card"
        return next((blame for blame, xids in _XIDS_BY_BLAME.items() if self.xid in xids), "unclear")

    @property
    def what_happened(self) -> str:
        """The words that follow the card's name."""
        if self.kind == "ecc":
            return "had an uncorrected memory error"
        if self.kind == "lost":
            return "was lost to its driver"
        if self.xid is None:
            return "reported an Xid error"
        meaning = _MEANINGS.get(self.xid)
        return f"reported Xid {self.xid}" + (f" ({meaning})" if meaning else "")
