"""Mamba-1 as Equinox modules. Needs: pip install equinox safetensors huggingface-hub"""

from mamba_scan.models._config import MambaConfig
from mamba_scan.models._lm import MambaLM
from mamba_scan.models._mixer import MambaMixer, MixerState

__all__ = ["MambaConfig", "MambaLM", "MambaMixer", "MixerState"]
