"""Mamba as Equinox modules. Needs: pip install equinox safetensors huggingface-hub"""

from mamba_scan.models._config import MambaConfig
from mamba_scan.models._lm import MambaLM
from mamba_scan.models._mamba1 import MambaMixer
from mamba_scan.models._mixer import MixerState

__all__ = ["MambaConfig", "MambaLM", "MambaMixer", "MixerState"]
