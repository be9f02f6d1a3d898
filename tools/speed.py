"""Measures the time, disk and peak memory of recording and comparing.

    python tools/speed.py small     30,000 ops on 16 x 16 tensors, under each dumper
    python tools/speed.py model     distilgpt2, 2 x 128 tokens, forward and backward, under each
    python tools/speed.py compare   comparing traces of that step
    python tools/speed.py generate  comparing 32 generated tokens, float32 against bfloat16
    python tools/speed.py million   comparing a million differing ops
    python tools/speed.py spread    two workers against one
    python tools/speed.py billion   a forward pass of 1.1 billion parameters, in both dtypes (Linux)
    python tools/speed.py large     the memory and cores for comparing tensors of 1 GB (Linux)
    python tools/speed.py bert      the BERT example, by mask
    python tools/speed.py zoom      a fault in gpt2 at 512 tokens, by sketching and zooming

Each row runs in a fresh process with one thread, in turns with the work that it is held against.
It gives the median CPU time, and the median and range of the rounds' ratios. On another `--device`
it is wall time, synchronised.
msProbe is measured if `mindstudio-probe` is installed. `zoom`, `large` and `billion` need
10 GB in TMPDIR.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import faults
import torch
from dumpers import DUMPERS, PATCHING
from torch import nn

import opdiff

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
import bert_aten


def small_ops(device, count=30_000, dtype=torch.float32):
    """A matmul, a tanh and an add, over and over. No two results are equal."""
    torch.manual_seed(0)
    weight = torch.randn(16, 16).div(8).to(device, dtype)
    start, shift = torch.randn(2, 16, 16).to(device, dtype)

    def step():
        x = start
        for turn in range(count // 3):
            x = torch.add((x @ weight).tanh(), shift, alpha=1 + turn % 997 / 997)

    return nn.Identity(), step


def small_modules(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(10) for part in (nn.Linear(16, 16), nn.Tanh())))
    model, batches = model.to(device), [torch.randn(16, 16).to(device) for _ in range(187)]

    def step():
        for batch in batches:
            model(batch).sum().backward()

    return model, step


def language_model(device, name="distilbert/distilgpt2", shape=(2, 128), attention="eager"):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(name, attn_implementation=attention).eval().to(device)
    torch.manual_seed(0)
    tokens = torch.randint(1000, 5000, shape).to(device)

    def step():
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()

    return model, step


def seconds(work, device="cpu"):
    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    work()
    if device != "cpu":
        torch.accelerator.synchronize()
    return clock() - start


def in_turns(works, options):
    """The times of each."""
    rounds = [[seconds(work, options.device) for work in works] for _ in range(options.repeats)]
    return list(zip(*rounds, strict=True))


def against(usual, spent):
    """Two cells: the time, and the ratio."""
    ratios = [mine / base for base, mine in zip(usual, spent, strict=True)]
    digits = 2 if median(ratios) < 3 else 1
    middle, low, high = (f"{pick(ratios):.{digits}f}" for pick in (median, min, max))
    return f"{median(spent):.2f} s", f"{middle}x ({low} to {high})"


def peak_memory():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def megabytes(size):
    return f"{size / 1e6:,.{1 if size < 1e7 else 0}f} MB"


def disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _quietly(function, *args):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return function(*args)


def in_a_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, function, *args).result()


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def watched(build, name, base, options, folder):
    model, step = build(options.device)

    def under(dumper):
        """The time and the disk of one run, whose files are deleted outside the timing."""
        with tempfile.TemporaryDirectory(dir=folder) as own:

            def run():
                with DUMPERS[dumper](Path(own), model):
                    step()

            return seconds(run, options.device), disk(Path(own))

    under(base)  # a warm-up
    if name in PATCHING:
        usual = [under(base) for _ in range(options.repeats)]
        mine = [under(name)] * options.repeats
    else:
        rounds = [(under(base), under(name)) for _ in range(options.repeats)]
        usual, mine = zip(*rounds, strict=True)
    times = ([spent for spent, _ in runs] for runs in (usual, mine))
    return *against(*times), megabytes(mine[-1][1]), megabytes(peak_memory())


def side_by_side(build, base, options, folder):
    print_header(build.__name__.replace("_", " "), "Time", f"Against {base}", "Disk", "Peak memory")
    for name in (name for name in DUMPERS if options.only in name):
        print_row(name, *in_a_fresh_process(watched, build, name, base, options, folder))


def small(options, folder):
    for build in small_ops, small_modules:
        side_by_side(build, "empty dispatch mode", options, folder)


def model(options, folder):
    side_by_side(language_model, "plain", options, folder)


def recorded(step, path, **settings):
    with opdiff.record(path, overwrite=True, **settings):
        step()
    return path


def matching(reference, candidate):
    report = opdiff.compare(reference, candidate)
    assert report.verdict == "match", report


def compared(level, attention, options, folder):
    steps = [language_model(options.device, attention=each)[1] for each in ("eager", attention)]
    paths = [recorded(step, folder / f"{at}.h5", level=level) for at, step in enumerate(steps)]
    return against(*in_turns([steps[0], lambda: matching(*paths)], options))


def held_to_a_golden(options, folder):
    step = language_model(options.device)[1]

    def check(**settings):
        with opdiff.golden(folder / "golden.h5", **settings):
            step()

    check(update=True)
    return against(*in_turns([step, check], options))


def compare(options, folder):
    print_header("Compare", "Level", "Time", "Against a plain step")
    for title, attention in (
        ("Two equal traces", "eager"),
        ("Eager against fused attention", "sdpa"),
    ):
        for level in (level for level in ("full", "sketch") if options.only in level):
            cells = in_a_fresh_process(compared, level, attention, options, folder)
            print_row(title, level, *cells)
    if options.only in "golden":
        cells = in_a_fresh_process(held_to_a_golden, options, folder)
        size = (folder / "golden.h5").stat().st_size
        print_row(f"The step, held to a golden of {size / 1000:.0f} KB", "sketch", *cells)


def generation(dtype):
    import transformers

    name = "distilbert/distilgpt2"
    model = language_model("cpu", name, attention="sdpa")[0].to(dtype)
    # Both dtypes go on repeating it. After another token, there would be nothing to compare.
    text = "The quick brown fox jumps over the lazy dog. The quick brown"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    return lambda: model.generate(**prompt, min_new_tokens=32, max_new_tokens=32, do_sample=False)


def generated(options, folder):
    steps = generation(torch.float32), generation(torch.bfloat16)
    paths = [recorded(step, folder / f"{at}.h5") for at, step in enumerate(steps)]
    return against(*in_turns([steps[0], lambda: matching(*paths)], options))


def generate(options, folder):
    print_header("Compare", "Time", "Against a plain generation in float32")
    print_row("32 tokens, float32 and bfloat16", *in_a_fresh_process(generated, options, folder))


def record_a_million(device, level, path, dtype):
    step = small_ops(device, 1_000_002, dtype)[1]
    return seconds(lambda: recorded(step, path, level=level), device), peak_memory()


def compare_a_million(reference, candidate):
    return seconds(lambda: matching(reference, candidate)), peak_memory()


def million(options, folder):
    print_header("A million ops", "Time", "Against recording both", "Peak memory")
    level, paths = options.only or "full", (folder / "wide.h5", folder / "narrow.h5")
    rows = {
        f"Record in {dtype}": in_a_fresh_process(
            record_a_million, options.device, level, path, dtype
        )
        for path, dtype in zip(paths, (torch.float64, torch.float32), strict=True)
    }
    both = sum(spent for spent, _ in rows.values())
    rows["Compare them"] = in_a_fresh_process(compare_a_million, *paths)
    rows["Compare one with itself"] = in_a_fresh_process(compare_a_million, paths[1], paths[1])
    for title, (spent, peak) in rows.items():
        print_row(title, f"{spent:.1f} s", f"{spent / both:.2f}x", megabytes(peak))


def spread_out(steps, options, folder):
    paths = [recorded(step, folder / f"{at}.h5") for at, step in enumerate(steps())]
    reports = set()

    def wall_time(workers):
        start = time.perf_counter()
        report = opdiff.compare(*paths, workers=workers)
        spent = time.perf_counter() - start
        reports.add(hash(json.dumps(report.to_dict())))
        return spent

    one, two = zip(*([wall_time(1), wall_time(2)] for _ in range(options.repeats)), strict=True)
    assert len(reports) == 1, "the reports differ"
    return f"{median(two):.2f} s", *against(two, one)


def both_attentions():
    return [language_model("cpu", attention=each)[1] for each in ("eager", "sdpa")]


def both_precisions():
    return [small_ops("cpu", 150_000, dtype)[1] for dtype in (torch.float64, torch.float32)]


def spread(options, folder):
    print_header("Wall time", "Two workers", "One", "Gain")
    for title, steps in (("Eager and fused", both_attentions), ("Tiny ops", both_precisions)):
        print_row(title, *in_a_fresh_process(spread_out, steps, options, folder))


def record_a_billion(folder):
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
    torch.manual_seed(0)
    model, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(32000, (1, 128))
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        for parameter in model.parameters():  # as `from_pretrained` does, which spares buffers
            parameter.data = parameter.data.to(dtype)
        step, path = torch.no_grad()(lambda: model(tokens)), folder / f"{len(rows)}.h5"
        step()
        times = seconds(step), seconds(functools.partial(recorded, step, path))
        rows.append((str(dtype), *(f"{t:.1f} s" for t in times), megabytes(path.stat().st_size)))
    return model.num_parameters(), rows


def billion(options, folder):
    count, rows = in_a_fresh_process(record_a_billion, folder)
    print_header(f"Llama, {count:,} parameters, 128 tokens", "Plain", "Recorded", "Disk")
    for row in rows:
        print_row(*row)
    by_workers(folder / "0.h5", folder / "1.h5")


def memory_in_use(process):
    """With its workers. Pages that are mapped from the traces count, and shared ones once."""
    with contextlib.suppress(OSError, IndexError):  # it has just ended
        own = Path(f"/proc/{process}/smaps_rollup").read_text().partition("Pss:")[2].split()[0]
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        return (int(own) << 10) + sum(map(memory_in_use, children))
    return 0


def compare_large(workers, reference, candidate):
    compare, sizes, done = opdiff.compare, [], threading.Event()

    def watch():
        while not done.wait(0.25):
            sizes.append(memory_in_use(os.getpid()))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    report = compare(reference, candidate, workers=workers)
    done.set()
    answer = f"`{report.culprit.op}`" if report.culprit else report.verdict
    return f"{time.perf_counter() - start:.1f} s", megabytes(max(sizes)), answer


def by_workers(reference, candidate):
    print_header("Workers", "Wall time", "Peak memory", "Answer")
    for workers in (1, 2):
        print_row(str(workers), *in_a_fresh_process(compare_large, workers, reference, candidate))


def large(options, folder):
    """Three ops with results of 1 GB each. One element of the first is wrong."""
    left, right = torch.randn(32768, 64), torch.randn(64, 8192) / 8

    def step():
        (left @ right).tanh().softmax(-1)

    reference = recorded(step, folder / "reference.h5")
    with faults.planted("mm", faults.one_element(1e-3)):
        candidate = recorded(step, folder / "candidate.h5")
    by_workers(reference, candidate)


def bert_times(mask, options, folder):
    layer, args = bert_aten.build(mask=mask, device=options.device)
    iterations = 20

    def run(name):
        with torch.no_grad(), DUMPERS[name](Path(tempfile.mkdtemp(dir=folder)), layer):
            for _ in range(iterations):  # another input each time, or it would be stored once
                layer(args[0].add_(0.01), args[1])

    works = [lambda name=name: run(name) for name in ("plain", "opdiff sketch", "opdiff full")]
    for work in works:
        work()
    return [median(spent) / iterations for spent in in_turns(works, options)]


def bert(options, folder):
    torch.set_num_threads(1)
    print_header("Mask", "Plain", "Sketch", "Full")
    for mask in bert_aten.MASKS:
        print_row(mask, *(f"{spent * 1e3:.1f} ms" for spent in bert_times(mask, options, folder)))


def zoom(options, folder):
    """The reference has fused attention, so every op after the first block's differs by noise."""
    torch.set_num_threads(1)
    gpt2 = {"name": "openai-community/gpt2", "shape": (1, 512)}
    steps = [language_model("cpu", attention=each, **gpt2)[1] for each in ("sdpa", "eager")]

    def report_on(*settings):
        fault = faults.planted("tanh", faults.scaled(1e-3), call=7)
        paths = folder / "reference.h5", folder / "candidate.h5"
        for step, path, each, context in zip(
            steps, paths, settings, (contextlib.nullcontext(), fault), strict=True
        ):
            with context:
                recorded(step, path, **each)
        return opdiff.compare(*paths), disk(folder)

    print_header("Pass", "Culprit", "Cause", "Disk, both sides", "Share")
    passes = {"Full": report_on({}, {}), "Sketch": report_on(*[{"level": "sketch"}] * 2)}
    windows = passes["Sketch"][0].to_dict()["zoom"].values()
    passes["Zoom"] = report_on(*({"zoom": ops} for ops in windows))
    for title, (report, size) in passes.items():
        found, share = report.culprit, size / passes["Full"][1]
        where = f"`{found.op}` in `{found.module}`, op {found.index}"
        print_row(title, where, found.cause, megabytes(size), f"{share:.2%}")


def main():
    every = small, model, compare, generate, million, spread, billion, large, bert, zoom
    commands = {each.__name__: each for each in every}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("commands", nargs="+", choices=commands)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", default="", help="only the dumpers or levels with this in them")
    options = parser.parse_args()
    for name in options.commands:
        with tempfile.TemporaryDirectory() as folder:
            commands[name](options, Path(folder))


if __name__ == "__main__":
    main()
