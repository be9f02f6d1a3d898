"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

TARGETS = """\b
A TARGET is a torch device, then modifiers joined by +:
  fp64 fp32 fp16 bf16            cast the model and its float inputs
  autocast-fp16 autocast-bf16    run the forward pass under autocast
  inductor aot_eager             or any other backend of torch.compile
  channels_last no-mkldnn sdpa-math tf32
For example: cpu+fp64, cuda:1, npu+autocast-bf16.
"""

Rtol = Annotated[
    float | None,
    Option(
        metavar="R", help="Name the first op outside torch.isclose with this relative tolerance."
    ),
]
Atol = Annotated[float | None, Option(metavar="A", help="The same, with this absolute tolerance.")]
JsonFile = Annotated[
    Path | None,
    Option(
        "--json",
        metavar="FILE",
        help="Also write the full report as JSON. With -, write only that, to standard output.",
    ),
]
ListOps = Annotated[bool, Option("--ops", help="Also list the errors of every op that differs.")]
Backward = Annotated[
    bool,
    Option(
        "--backward", help="Also differentiate the output's .loss, or else the sum of the outputs."
    ),
]
Cotangent = Annotated[
    str | None,
    Option(
        metavar="ones|random",
        help="Weights for that sum. By default ones, plus random where ones give no gradient.",
    ),
]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Also print the counts, unpaired ops and every finding.")
]
SyncRng = Annotated[
    bool, Option("--sync-rng", help="Draw the same random numbers on any device and in any dtype.")
]
CompileMode = Annotated[
    str | None,
    Option(metavar="MODE", help="torch.compile's mode, such as max-autotune, for +inductor."),
]
Dynamic = Annotated[bool, Option("--dynamic", help="Compile with dynamic shapes.")]
NarrowSeconds = Annotated[
    float,
    Option(metavar="S", help="How long to recompile pieces of a wrong graph. 0 turns that off."),
]
Keep = Annotated[
    Path | None,
    Option(metavar="DIR", help="Keep both traces here. On a divergence they are always kept."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already there.")]
Imports = Annotated[
    list[str] | None,
    Option(
        "--import",
        metavar="FILE.py|MODULE",
        help="Import this first, to register ops or a device. May be repeated.",
    ),
]

Steps = Annotated[
    str | None,
    Option(metavar="N-M", help="Only these steps: 3, 10-12 or 100-."),
]
Modules = Annotated[
    list[str] | None,
    Option(metavar="PATHS", help="Only ops in these modules: 'blocks.*.mlp'."),
]
OpNames = Annotated[
    list[str] | None,
    Option("--only-ops", metavar="NAMES", help="Only these ops: 'gelu,*norm*'."),
]
Phases = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Only forward, backward or optimizer."),
]
Ranks = Annotated[str | None, Option(metavar="N-M", help="Only these ranks.")]
Zoom = Annotated[
    bool,
    Option("--zoom", help="Sketch both sides, then record only the suspects in full. Saves disk."),
]
MaxSize = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="Such as 20GB. Near it, a trace falls back to sketches. Default: half the free space.",
    ),
]
First = Annotated[
    bool, Option("--first", help="Stop at the culprit, as soon as nothing earlier can replace it.")
]
Workers = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Processes that check ops. Default: torch's thread count, on large traces.",
    ),
]
JudgeOn = Annotated[
    str | None,
    Option(metavar="DEVICE", help="Do the heavy float64 work there. The CPU confirms findings."),
]
