"""What a site keeps between rounds: its optimiser's state and, under FedBN, its normalisation layers."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch

from crswin_nnunet.federated.learner import Learner
from crswin_nnunet.federated.messages import AtStep, Refusal, Tensors, Train
from crswin_nnunet.federated.summation import check_tensors
from crswin_nnunet.federated.tensors import CPU, assign, copied, prefixed, read_tensors, section, write_tensors
from crswin_nnunet.files import remove_partials


class SiteState:
    """The state lies on disk under its step count, and the server names the count that it has accepted.

    So a round that was lost is repeated from the same state. Between requests the network has no memory of its own,
    which lets any number of sites share one machine.
    """

    def __init__(self, learner: Learner, work: Path) -> None:
        self.learner, self.trainer = learner, learner.trainer
        task = learner.task  # the moments of plain training must never reach a private round
        self.folder = work / "state" / f"{task.run}_fold_{task.fold}_{task.privacy.dp or 'plain'}"
        self._initial_norms = copied(learner.tensors.local, CPU)
        self._layouts = [(tensor, tensor.shape, tensor.stride()) for tensor in learner.tensors.shared.values()]
        remove_partials(self.folder)
        self._release()

    @contextlib.contextmanager
    def restored(self, request: AtStep) -> Iterator[None]:
        """Inside, the learner has the request's weights and its own state as of the request's step."""
        try:
            for tensor, shape, strides in self._layouts:
                tensor.data = tensor.new_empty_strided(shape, strides)
            self._load(request)
            yield
        finally:
            self._release()

    def save(self, request: Train, steps: int) -> None:
        trainer = self.trainer
        tensors = prefixed("norms", self.learner.tensors.local)
        for name, weight in trainer.unwrapped_network().named_parameters():
            tensors |= prefixed(f"optimizer/{name}", trainer.optimizer.state.get(weight, {}))
        tensors = copied(tensors, CPU)
        if trainer.grad_scaler:
            tensors["scaler"] = torch.tensor(list(json.dumps(trainer.grad_scaler.state_dict()).encode())).byte()
        write_tensors(self._file(request.step + steps), tensors)
        for file in set(self.folder.iterdir()) - {self._file(request.step), self._file(request.step + steps)}:
            file.unlink()

    def _file(self, step: int) -> Path:
        return self.folder / f"step_{step}.safetensors"

    def _load(self, request: AtStep) -> None:
        tensors, file, training = self.learner.tensors, self._file(request.step), isinstance(request, Train)
        check_tensors(request.tensors, tensors.shared)
        assign(tensors.shared, request.tensors)
        # An optimiser can start afresh. Norms that do not fit the shared weights would give wrong masks.
        if request.step and tensors.local and not file.exists():
            raise Refusal("its work folder has lost its normalisation layers")
        stored = read_tensors(file) if (training or tensors.local) and file.exists() else {}
        assign(tensors.local, section("norms", stored) or self._initial_norms)
        if training:
            self._load_optimizer(stored)

    def _load_optimizer(self, stored: Tensors) -> None:
        trainer = self.trainer
        weights = dict(trainer.unwrapped_network().named_parameters())
        for path, value in copied(section("optimizer", stored), trainer.device).items():
            name, key = path.split("/")
            # A fused optimiser wants each tensor aligned, and laid out as its weight is.
            like = weights[name] if value.shape == weights[name].shape else value
            trainer.optimizer.state[weights[name]][key] = torch.empty_like(like, dtype=value.dtype).copy_(value)
        if trainer.grad_scaler and "scaler" in stored:
            trainer.grad_scaler.load_state_dict(json.loads(stored["scaler"].numpy().tobytes()))

    def _release(self) -> None:
        self.trainer.release_step_memory()
        self.trainer.optimizer.state.clear()
        for tensor, _, _ in self._layouts:
            tensor.data = tensor.new_empty(0)
