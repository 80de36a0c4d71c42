"""Running a paper's experiment configs side by side, and reporting on them."""

import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from datetime import datetime
from importlib import import_module
from pathlib import Path

from tqdm import tqdm

from torchkrl.errors import InputError, check_choice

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
    elif checkpoint.read(folder)["settings"]["replicas"] == run.settings.replicas:
        resume(folder)
    else:
        raise InputError(f"{folder.parent} holds runs of the other mode. Give --out a new folder.")


def reproduce_paper(paper: str, quick: bool, out: str | None) -> str:
    check_choice("paper", paper, PAPERS)
    import torch

    from torchkrl.plots.canvas import save
    from torchkrl.training.folder import write_atomically

    module = import_module(f"torchkrl.reproduce.{paper}")
    folder = Path(out or f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{paper}")
    workers = min(torch.get_num_threads(), len(module.LABELS))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(
                _train, [f"experiment={paper}/{name}", *module.quick(name) * quick], folder / name
            )
            for name in module.LABELS
        ]
        try:
            for job in tqdm(as_completed(jobs), paper, len(jobs), unit="experiment"):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
    with torch.no_grad():
        for name, figure in module.figures(folder):
            save(figure, folder / "figures" / f"{name}.png")
        lines = ["The paper's claims, with means and 95% intervals over replicas.", ""]
        lines += map(str, module.claims(folder))
    if quick:
        lines.append("\nQuick mode has too few replicas and episodes to settle any claim.")
    write_atomically(folder / REPORT, "\n".join([*lines, ""]).encode())
    return "\n".join([*lines, f"\nFigures and {REPORT}: {folder}"])
