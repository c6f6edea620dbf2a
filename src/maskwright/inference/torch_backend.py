"""Runs a model in torch."""

import numpy as np
import torch

from maskwright.config.schema import Settings
from maskwright.data.sampling.packing import Rows
from maskwright.hf.load import Pretrained, task_head
from maskwright.model.heads import text_vectors
from maskwright.runtime.device import Device, choose_kind
from maskwright.telemetry.log import Log
from maskwright.training.objective import as_tensors


class TorchModel:
    def __init__(self, source: Pretrained, settings: Settings, device: Device | None) -> None:
        """Without an opened `device`, it runs in fp32 and leaves the process's threads and allocator as they are."""
        if not device:
            kind = choose_kind(settings.device, Log(), insist=False)
            device = Device(torch.device(kind), kind, "fp32", memory=0)
        self.device = device
        self.embedding = settings.embedding
        self.model = source.with_heads(task_head(settings.task)).to(device.torch_device)

    def __call__(self, rows: Rows) -> np.ndarray:
        """Return a batch's outputs as the model's head gives them; or, of an embedding model, its vectors."""
        inputs = self.device.to_device(as_tensors(rows))
        with torch.no_grad(), self.device.autocast():
            outputs = self.model.outputs(inputs).float()
        return (text_vectors(outputs, inputs, self.embedding) if self.embedding.pooling else outputs).cpu().numpy()
