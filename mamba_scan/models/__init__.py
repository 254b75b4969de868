"""Mamba as Equinox modules. Needs: pip install equinox safetensors huggingface-hub"""

from mamba_scan.models._config import Mamba2Config, MambaConfig
from mamba_scan.models._lm import MambaLM
from mamba_scan.models._mamba1 import MambaMixer
from mamba_scan.models._mamba2 import Mamba2Mixer
from mamba_scan.models._mixer import MixerState

__all__ = ["Mamba2Config", "Mamba2Mixer", "MambaConfig", "MambaLM", "MambaMixer", "MixerState"]
