"""The tables and plots of the docs on defenses and bounds: `python -m benchmarks.wikitext --help`."""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import mti_jax as mti
from benchmarks.suites import GPT2, SMOL

IMAGE_DIRECTORY = Path(__file__).parent.parent / "docs" / "images"


def load_paragraphs(
    lm: mti.LanguageModel, data_directory: Path, token_count: int
) -> tuple[list[list[int]], list[list[int]]]:
    """Return the first `token_count` tokens of long paragraphs, shuffled, from each half of the articles."""
    path = data_directory / "wikitext.jsonl"
    rows = pd.read_json(path, lines=True, dtype=False, encoding="utf-8-sig")["text"]
    articles = rows.str.match(r" = [^=]").cumsum()
    halves = (rows[articles <= articles.max() // 2], rows[articles > articles.max() // 2])
    encoded = (lm.tokenizer(half.sample(frac=1, random_state=0).tolist()).input_ids for half in halves)
    first, second = ([ids[:token_count] for ids in half if len(ids) >= token_count] for half in encoded)
    return first, second


def run_grid_study(lm: mti.LanguageModel, data_directory: Path, with_timings: bool = False) -> pd.DataFrame:
    calibration_texts, held_out = load_paragraphs(lm, data_directory, 64)
    calibration = mti.calibrate(lm, calibration_texts[:128])
    middle_layers = range(lm.n_layers // 3, 2 * lm.n_layers // 3)
    search = mti.Optimized(mti.OutputDivergence(), epsilon=16, steps=10)
    corruptions = [mti.Gaussian(0.8, relative=True), mti.Zeroing(0.64), mti.Rotation(47), search]
    attacks = [
        mti.Attack(corruption, layers=middle_layers, schedule=mti.Once(0)) for corruption in corruptions
    ]
    defenses = [
        mti.CacheReset(8, start=4, layers=middle_layers),
        mti.DropoutMask(0.1, layers=middle_layers),
        mti.AttentionSmoothing(0.5, layers=middle_layers),
        mti.NormClip(calibration),
        mti.Detector(calibration, evict=True),
        mti.Recompute(8, start=4),
        mti.Checksum(),
    ]
    prompts, texts = zip(*((ids[:48], ids[48:]) for ids in held_out[:8]), strict=True)
    options = {"prompt": prompts, "relative_norm": 0.8, "timings": 5 * with_timings}
    table = mti.grid(lm, texts, attacks[:1] if with_timings else attacks, defenses, **options)
    print(*table.attrs["attacks"].values(), sep="\n")
    return table


def run_timing_study(lm: mti.LanguageModel, data_directory: Path) -> pd.DataFrame:
    """Time the grid in a separate study, since timing a cell compiles it again."""
    return run_grid_study(lm, data_directory, with_timings=True)[["seconds", "slowdown"]]


def run_lossy_study(lm: mti.LanguageModel, data_directory: Path) -> pd.DataFrame:
    channel_options = {"scales": "channel", "group_size": 32, "target": "keys"}
    caches = {
        "Quantize(8)": mti.Quantize(8),
        'Quantize(fp8="e4m3")': mti.Quantize(fp8="e4m3"),
        "Quantize(4)": mti.Quantize(4),
        "Quantize(4, group_size=16)": mti.Quantize(4, group_size=16),
        "Quantize(4, window=16)": mti.Quantize(4, window=16),
        "4 bits, keys per channel": [mti.Quantize(4, **channel_options), mti.Quantize(4, target="values")],
        "Quantize(2)": mti.Quantize(2),
        "2 bits, keys per channel": [mti.Quantize(2, **channel_options), mti.Quantize(2, target="values")],
        "Evict(64)": mti.Evict(64),
        "Evict(64, first=0)": mti.Evict(64, first=0),
        'Evict(64, "attention")': mti.Evict(64, "attention"),
    }
    texts = load_paragraphs(lm, data_directory, 256)[1][:8]
    return mti.grid(lm, texts, defenses=caches, timings=0).loc["none"]


def run_roc_study(lm: mti.LanguageModel, data_directory: Path) -> pd.DataFrame:
    calibration_texts, held_out = load_paragraphs(lm, data_directory, 64)
    calibration, layers = mti.calibrate(lm, calibration_texts[:128]), [lm.n_layers // 2]
    corruptions = {
        "Gaussian(0.1, relative=True)": mti.Gaussian(0.1, relative=True),
        "Gaussian(0.5, relative=True)": mti.Gaussian(0.5, relative=True),
        "Zeroing(0.25)": mti.Zeroing(0.25),
        "Rotation(29)": mti.Rotation(29),
        "SignFlip(0.06)": mti.SignFlip(0.06),
        "Permutation()": mti.Permutation(),
        "BitFlip(0.001)": mti.BitFlip(0.001),
        "Optimized(OutputDivergence(), 1)": mti.Optimized(mti.OutputDivergence(), 1, steps=10),
    }
    attacks = {name: mti.Attack(corruption, layers=layers) for name, corruption in corruptions.items()}
    figure, columns = Figure(figsize=(9, 4), layout="constrained"), {}
    for statistic, ax in zip(("channels", "norm"), figure.subplots(1, 2, sharey=True), strict=True):
        curves = mti.roc(
            lm, held_out[:32], mti.Detector(calibration, statistic=statistic, layers=layers), attacks
        )
        by_attack = curves.groupby("attack", sort=False)
        for name, curve in by_attack:
            ax.plot(curve.false_alarm_rate, curve.detection_rate, label=name)
        ax.set(title=f'statistic="{statistic}"', xlabel="false alarm rate", ylabel="detection rate")
        at_default = curves[curves.threshold >= 1].groupby("attack").last()
        columns[statistic] = pd.DataFrame(
            {
                "auc": by_attack.auc.first(),
                "detected at 1%": curves[curves.false_alarm_rate <= 0.01]
                .groupby("attack")
                .detection_rate.max(),
                "detected by default": at_default.detection_rate,
                "false by default": at_default.false_alarm_rate,
            }
        ).fillna(0)
    ax.legend(fontsize=7, loc="lower right")
    if lm.name == GPT2:
        figure.savefig(IMAGE_DIRECTORY / "roc.png", dpi=110)
    return pd.concat(columns, axis=1)


def run_bounds_study(lm: mti.LanguageModel, data_directory: Path) -> pd.DataFrame:
    layer, texts = lm.n_layers // 2, load_paragraphs(lm, data_directory, 256)[1][:4]
    prompts, continuations = [ids[:-8] for ids in texts], [ids[-8:] for ids in texts]
    corruptions = {
        "Gaussian": [mti.Gaussian(epsilon / 8) for epsilon in (0.03, 0.3, 3)],
        "Optimized": [
            mti.Optimized(mti.AttentionDivergence(), epsilon, steps=5) for epsilon in (0.03, 0.3, 3)
        ],
    }
    table = pd.concat(
        mti.bounds(
            lm, continuations, mti.Attack(corruption, layers=[layer], mode="transient"), prompt=prompts
        ).assign(attack=name)
        for name, strengths in corruptions.items()
        for corruption in strengths
    )
    table = table.assign(ours=table.observed / table.bound, paper=table.observed / table.paper_bound)
    figure = Figure(figsize=(13, 3), layout="constrained")
    for ax, (quantity, rows) in zip(
        figure.subplots(1, 5), table[table.layer == layer].groupby("quantity"), strict=True
    ):
        for name, points in rows.groupby("attack"):
            ax.loglog(points.bound, points.observed, ".", markersize=2, alpha=0.4, label=name)
        ax.plot(*[[rows.bound.min(), rows.bound.max()]] * 2, color="black", linewidth=0.7)
        ax.set(title=quantity, xlabel="bound")
    figure.axes[0].set_ylabel("observed")
    figure.axes[0].legend(markerscale=5)
    if lm.name == GPT2:
        figure.savefig(IMAGE_DIRECTORY / "bounds.png", dpi=110)
    print(f"{len(table)} rows, of which {(table.observed > table.bound).sum()} exceed their bound")
    return (
        table[table.layer == layer].groupby(["quantity", "attack"])[["ours", "paper"]].agg(["median", "max"])
    )


def main() -> None:
    studies = {
        "grid": run_grid_study,
        "times": run_timing_study,
        "lossy": run_lossy_study,
        "roc": run_roc_study,
        "bounds": run_bounds_study,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument(
        "--data-dir", type=Path, required=True, help="contains wikitext.jsonl, with a column 'text'"
    )
    parser.add_argument("--model", action="append", help="repeatable; by default GPT-2 and SmolLM2")
    options = parser.parse_args()
    for name in options.model or (GPT2, SMOL):
        print(f"\n{name}\n", flush=True)
        table = studies[options.study](mti.load(name), options.data_dir)
        print(table.to_string(float_format="{:.3g}".format), flush=True)


if __name__ == "__main__":
    main()
