"""Running a paper's experiment configs side by side, and reporting on them."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import datetime
from importlib import import_module
from pathlib import Path

from tqdm import tqdm

from torchkrl.errors import InputError, check_choice
from torchkrl.reproduce.readings import READINGS

PAPERS = ("loth2007", "rasmussen2003")
REPORT = "claims.txt"


def _train(overrides: list[str], folder: Path) -> None:
    import torch

    from torchkrl.api import resume, start
    from torchkrl.cli.build import build_run
    from torchkrl.cli.train import compose
    from torchkrl.training import checkpoint
    from torchkrl.training.folder import LAST

    torch.set_num_threads(1)
    logging.getLogger("torchkrl").setLevel(logging.ERROR)  # Each summary.json has its warnings.
    run = build_run(compose([*overrides, "report.progress=false", "report.figures=false"]))
    if not (folder / LAST).exists():
        start(run, folder)
    elif (stored := checkpoint.read(folder)["settings"]["replicas"]) == run.settings.replicas:
        resume(folder)
    else:
        raise InputError(
            f"{folder} holds {stored} replicas and not {run.settings.replicas}, so it is of the "
            "other mode or of an earlier version. Give --out a new folder."
        )


def _train_all(runs: dict[Path, list[str]], title: str) -> None:
    import torch

    workers = min(torch.get_num_threads(), len(runs))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_train, overrides, folder) for folder, overrides in runs.items()]
        try:
            for job in tqdm(as_completed(jobs), title, len(jobs), unit="experiment"):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


def reproduce_paper(paper: str, quick: bool, out: str | None, reading: str | None = None) -> str:
    check_choice("paper", paper, PAPERS)
    if reading is not None:
        if paper != "loth2007":
            raise InputError(f"--reading is for loth2007. {paper} always runs all its variants.")
        check_choice("reading", reading, [*READINGS, "all"])
    import torch

    from torchkrl.plots.canvas import save
    from torchkrl.training.folder import write_atomically

    module = import_module(f"torchkrl.reproduce.{paper}")
    folder = Path(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{paper}")
    readings = [name for name in READINGS if reading in (name, "all")]
    plans = list(map(module.experiments, readings)) or [module.experiments()]
    runs = {
        folder / place: [*overrides, *module.quick(Path(place).name) * quick]
        for plan in plans
        for place, overrides in plan.items()
    }
    _train_all(runs, paper)
    lines = ["The paper's claims, with means and 95% intervals over replicas."]
    with torch.no_grad():
        for name in readings:
            lines += ["", f"Under the reading {name}:", *map(str, module.claims(folder, name))]
        if not readings:
            for name, figure in module.figures(folder):
                save(figure, folder / "figures" / f"{name}.png")
            lines += ["", *map(str, module.claims(folder))]
    if quick:
        lines.append("\nQuick mode has too few replicas and episodes to settle any claim.")
    report = f"claims-{reading}.txt" if reading else REPORT
    write_atomically(folder / report, "\n".join([*lines, ""]).encode())
    return "\n".join([*lines, f"\n{'Figures and ' * (not reading)}{report}: {folder}"])
