"""The frozen results of a comparison. Every kind of report renders these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from opdiff._findings.alignment import Alignment
from opdiff._trace import Frame, Op

Side = Literal["reference", "candidate"]
Cause = Literal[
    "kernel", "precision", "compiler", "argument", "input", "random", "structure", "tolerance"
]
OF_THE_PROGRAM: tuple[Cause, ...] = ("argument", "input", "structure")  # which later ops echo
Verdict = Literal["match", "diverged", "inconclusive"]
Progress = Callable[[str, int, int], None]  # the stage, then how much of it is done, of how much
SIDES: tuple[Side, Side] = ("reference", "candidate")


@dataclass(frozen=True, slots=True)
class Metrics:
    """How two tensors differ. Errors are infinite where only one has a NaN or an infinity."""

    elements: int
    max_abs_error: float
    max_rel_error: float
    max_ulps: float
    relative_l2: float
    cosine: float | None
    share_off: float
    worst_index: tuple[int, ...]
    worst_reference: float | complex
    worst_candidate: float | complex
    reference_nans: int
    reference_infinities: int
    candidate_nans: int
    candidate_infinities: int


@dataclass(frozen=True, slots=True)
class Place:
    """An op that bears on a finding. `index` is its position in the trace of `side`."""

    op: str
    side: Side
    module: str
    source: Frame | None
    user_source: Frame | None
    index: int

    @classmethod
    def of(cls, op: Op, side: Side) -> "Place":
        return cls(op.name, side, op.module, op.source, op.user_source, op.index)


@dataclass(frozen=True, slots=True)
class Finding:
    """One independent reason why the runs differ.

    `index` is the op's position in the trace of `side`. `count` says how often the same finding
    recurs at this line, and `modules` where. `metrics` compares the two sides' outputs; `error`
    compares this side's with float64. `details` holds the facts in `message` as data. `call`
    counts the model's calls from 0, where a step has several, as in generation. `counterpart` is
    what the other side did instead, and `origin` where the differing operand was made.
    """

    op: str
    overload: str
    cause: Cause
    side: Side
    phase: str
    step: int
    module: str
    source: Frame | None
    index: int
    message: str
    user_source: Frame | None = None
    metrics: Metrics | None = None
    error: Metrics | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    count: int = 1
    modules: tuple[str, ...] = ()
    rank: int | None = None
    call: int | None = None
    counterpart: Place | None = None
    origin: Place | None = None

    @classmethod
    def at(cls, op: Op, side: Side, cause: Cause, message: str, **extras: Any) -> "Finding":
        where = op.phase, op.step, op.module, op.source, op.index
        return cls(op.name, op.overload, cause, side, *where, message, op.user_source, **extras)

    @property
    def is_unsettled(self) -> bool:
        """Whether it rests on an estimate, where a replay might name the kernel and the side."""
        is_numeric = self.cause in ("kernel", "precision", "structure", "tolerance")
        return is_numeric and self.error is None and "estimate" in self.details


@dataclass(frozen=True, slots=True)
class Coverage:
    """`ops` counts a pair once, and leaves out views. It equals `compared` plus all `skipped`.

    Of those compared, `not_replayed` were judged only against the other side, by op name.
    """

    ops: int
    compared: int
    skipped: Mapping[str, int]
    identical: int
    not_replayed: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Unpaired:
    """Ops of one name and line that only one side ran."""

    side: Side
    op: str
    source: Frame | None
    count: int


@dataclass(frozen=True, slots=True)
class Difference:
    """A pair of ops whose outputs are not identical.

    The last three are in relative L2, and None where they were not worked out. `own_error` is the
    op's distance from float64 on its own inputs, on the worse side, and `budget` what rounding
    allows for that. `inherited_error` is how far apart the two sides' inputs were.
    """

    op: str
    reference_index: int
    candidate_index: int
    phase: str
    step: int
    module: str
    source: Frame | None
    metrics: Metrics
    own_error: float | None = None
    inherited_error: float | None = None
    budget: float | None = None


@dataclass(frozen=True, slots=True)
class Estimate:
    """A pair of sketched ops that are not identical, and bounds on their relative L2 distance."""

    op: str
    reference_index: int
    candidate_index: int
    phase: str
    step: int
    module: str
    source: Frame | None
    relative_l2: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class Contribution:
    """The share of a result's drift that the rounding of one line's ops accounts for.

    With `quantised`, it is the share of that weight's having been quantised on `side`.
    """

    op: str
    side: Side
    source: Frame | None
    share: float
    quantised: str | None = None


@dataclass(frozen=True, slots=True)
class LogProbabilities:
    """How far apart a result is that holds log-probabilities, in nats.

    `gaps` has the candidate's less the reference's, for each token: the one given, or the
    reference's likeliest. `kl` is the mean over the tokens of KL(reference, candidate). Where the
    result has only the chosen tokens it is an estimate, which takes them for the reference's draws.
    """

    name: str
    tokens: int
    mean_gap: float
    largest_gap: float
    worst_token: int
    kl: float
    is_estimate: bool
    gaps: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Drift:
    """How far apart one step's results are, in relative L2: the worst output and all gradients."""

    step: int
    output: float | None
    gradients: float | None


@dataclass(frozen=True, slots=True)
class Token:
    """The first token that the sides pick differently, in that call of the model and batch row.

    A margin is how far a side's logit for its own token is above that for the other side's.
    """

    step: int
    call: int
    row: int
    reference: int
    candidate: int
    reference_margin: float | None
    candidate_margin: float | None


@dataclass(frozen=True, slots=True)
class Confirmation:
    """A rerun with the culprit corrected. `gone` is None where it cannot be corrected."""

    gone: bool | None
    message: str


@dataclass(frozen=True, slots=True)
class ResultGap:
    """One result that both sides gave, and its distance in relative L2, where that is known.

    `shown_by` says why the two are one quantity: they are "identical", the "same ops" made them
    from the same leaves, their "twins" agree, or their recorded "values" do.
    """

    name: str
    kind: str
    step: int
    relative_l2: float | None
    shown_by: str


@dataclass(frozen=True, slots=True)
class Zoom:
    """The ops that one side should store. `command` follows `opdiff record -o TRACE`."""

    ops: str
    size: int
    command: tuple[str, ...] | None


@dataclass(frozen=True, slots=True)
class Outcome:
    findings: tuple[Finding, ...]
    coverage: Coverage
    trace_lengths: Mapping[Side, int]
    doubts: tuple[str, ...] = ()  # each is a reason why no finding does not mean a match
    notes: tuple[str, ...] = ()
    unpaired: tuple[Unpaired, ...] = ()
    differences: Sequence[Difference] = ()
    estimates: Sequence[Estimate] | None = None  # where either trace holds sketches
    results: tuple[ResultGap, ...] = ()
    zoom: Mapping[Side, Zoom] = field(default_factory=dict)
    drift: tuple[Drift, ...] = ()
    contributions: tuple[Contribution, ...] = ()
    log_probabilities: tuple[LogProbabilities, ...] = ()
    agreeing_before: int = 0
    inheriting: int = 0
    token: Token | None = None
    basis: str = ""  # what the ops were compared by, where that is less than their elements
    alignment: Alignment = field(default_factory=Alignment, compare=False, repr=False)

    @property
    def verdict(self) -> Verdict:
        return "diverged" if self.findings else "inconclusive" if self.doubts else "match"
