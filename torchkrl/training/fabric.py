"""Lightning Fabric, set up for one device, atomic checkpoints and optional TensorBoard."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities import rank_zero_only

from torchkrl.errors import InputError
from torchkrl.training.checkpoint import write
from torchkrl.training.run import Run


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own save is not atomic across file systems, and can swallow a PermissionError."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        write(Path(path), checkpoint)


def make_fabric(run: Run) -> Fabric:
    loggers = []
    if run.settings.tensorboard and run.folder is not None:
        if find_spec("tensorboard") is None:
            raise InputError("report.tensorboard needs TensorBoard: pip install tensorboard")
        # Loggers write at rank 0 alone, and Lightning takes the rank from SLURM_PROCID or RANK.
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
        # purge_step hides what a killed run logged after its last checkpoint.
        loggers.append(TensorBoardLogger(run.folder, "tensorboard", "", purge_step=run.updates + 1))
    return Fabric(
        accelerator=run.device.type,
        devices=1,
        loggers=list(loggers),
        # Each job of a sweep is a process on its own, even where Slurm or MPI is found.
        plugins=[AtomicCheckpointIO(), LightningEnvironment()],
    )
