"""A module whose buffers change size as it learns."""

from typing import Any

from torch import Tensor, nn


class Growing(nn.Module):
    """Loading a state gives each buffer the stored size."""

    def keep(self, **buffers: Tensor) -> None:
        """Register each tensor as a buffer under its keyword."""
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, buffer in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if prefix + name in state:
                setattr(self, name, buffer.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(state, prefix, *rest)
        self.loaded()

    def loaded(self) -> None:
        """Drop whatever was derived from the earlier buffers."""
