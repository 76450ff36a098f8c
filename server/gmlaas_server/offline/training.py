"""Training: `fit` for a network on labelled data of any task, and `descend` for everything else."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gmlaas_server.inference.devices import pick_device
from gmlaas_shared.backbones import Network, Spec, edge_arch
from gmlaas_shared.card import Task
from gmlaas_shared.datasets import Batch, Dataset, load_dataset, revision
from gmlaas_shared.datasets.links import with_fresh_negatives
from gmlaas_shared.models.folder import ModelInfo, claim_model_folder, save_model
from gmlaas_shared.outputs import OutputKind, output_kind

BATCH_GRAPHS = 64


class TrainingDefaults(NamedTuple):
    """Lengths count steps, so that small sets of graphs get more epochs. A full batch is a step an epoch."""

    arch: str
    lr: float
    weight_decay: float
    min_steps: int
    patience: int  # past min_steps, stop after this many without a better validation score
    memory: int  # validation sees a moving average of the weights over about this many steps


FULL_BATCH = TrainingDefaults("gcn", lr=0.01, weight_decay=5e-4, min_steps=200, patience=50, memory=1)
TRAINING_DEFAULTS: dict[Task, TrainingDefaults] = {
    "node": FULL_BATCH,
    "link": FULL_BATCH,
    "graph": TrainingDefaults("gin", lr=0.003, weight_decay=0.0, min_steps=600, patience=500, memory=100),
}


def train(
    dataset: str | Path = "digits",
    *,
    out: Path | str,
    task: Task | None = None,
    arch: str | None = None,
    hidden: int | None = None,
    layers: int | None = None,
    fold: int | None = None,
    epochs: int = 1000,
    seed: int = 0,
    device: str = "auto",
) -> ModelInfo:
    """Train a victim for at most `epochs`, and save its best validation epoch, with its data, to `out`.

    By default the task is the dataset's own, `arch` is gcn (for graphs, gin), and the sizes are its own.
    Where edges have features or types, `arch` is by default one that reads them.
    """
    with claim_model_folder(Path(out)):
        target = pick_device(device)
        data = load_dataset(dataset, task, fold).to(target)
        data.require_splits()
        default = edge_arch(data.task, data.schema) or TRAINING_DEFAULTS[data.task].arch
        spec = Spec(
            task=data.task,
            kind=data.kind,
            arch=default if arch is None else arch,
            features=data.x.shape[1],
            classes=data.classes,
            hidden=hidden,
            layers=layers,
            **data.schema.schema_fields(),
        )
        torch.manual_seed(seed)
        model = Network(spec, dropout=0.5).to(target)
        data = as_read_by(model.spec, data)
        model.standardise(data.y[data.train])
        best_epoch = fit(model, data.sparse(), epochs)
        notes = {
            "dataset": data.name,
            **({} if fold is None else {"fold": fold}),
            **({"revision": files} if (files := revision(dataset)) else {}),
            "data": data.summary(),
            "seed": seed,
            "epoch": best_epoch,
            **accuracies(model, data),
        }
        return save_model(Path(out), model, notes, data.tensors(), data.names())


def as_read_by(spec: Spec, data: Dataset) -> Dataset:
    """Without the edge fields that the model does not read, which its server would refuse."""
    unread = [name for name in data.graph.edge_fields() if name not in spec.edge_inputs]
    if unread:
        logging.getLogger(__name__).warning(
            "note: %s does not read the %s of %s, so clients will send none",
            spec.arch,
            " or ".join(unread),
            data.name,
        )
    return data.for_model(spec)


def batches(data: Dataset) -> Iterator[Batch]:
    """One epoch of the training rows: shuffled minibatches of graphs, or all nodes or pairs at once."""
    if data.task != "graph":
        yield with_fresh_negatives(data).select(data.train)
        return
    shuffled = data.train[torch.randperm(len(data.train), device=data.train.device)]
    # Even sizes: a last batch of a few graphs would throw batch norm off.
    yield from map(data.select, shuffled.tensor_split(-(-len(shuffled) // BATCH_GRAPHS)))


def own_loss(model: Network, batch: Batch) -> Tensor:
    """The task's loss, plus whatever a graph architecture adds."""
    if model.spec.task != "graph":
        return model.loss(batch.logits(model), batch.labels)
    graph = batch.graph
    h = model.embed(graph.x, graph.edge_index, graph.batch, None, **graph.edge_fields())
    logits = model.readout(h, graph.batch)
    return model.loss(logits, batch.labels) + model.encoder.penalty(
        h, graph.x, graph.edge_index, graph.owners
    )


def fit(
    model: nn.Module,
    data: Dataset,
    epochs: int,
    *,
    loss: Callable[[Any, Batch], Tensor] = own_loss,
    score: Callable[[Any], tuple[float, ...]] | None = None,
    lr: float | None = None,
) -> int:
    """Descend `loss` with Adam for at most `epochs`. Returns the epoch of the highest `score`, and leaves
    the model as it was then, in eval mode.

    The score is by default validation accuracy. Sets of graphs are small, so there the loss breaks ties.
    With labels or values it is the loss alone: a constant answer gets rare labels right, and R² stops at 0.
    For graphs, what is scored and kept is a moving average of the weights.
    """
    defaults, val = TRAINING_DEFAULTS[data.task], data.select(data.val)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(
        weights, lr=lr or defaults.lr, weight_decay=defaults.weight_decay, fused=True
    )

    def validate(model: nn.Module) -> tuple[float, ...]:
        accuracy, risk = measure(model, val, output_kind(data))
        if data.kind != "classes":
            return (-risk,)
        return (accuracy, -risk) if data.task == "graph" else (accuracy,)

    average = _Average(model, defaults.memory)
    best: tuple[float, ...] = ()
    best_epoch, best_step, best_weights = 0, 0, model.state_dict()
    for epoch in range(1, epochs + 1):
        for batch in batches(data):
            optimizer.zero_grad()
            loss(model.train(), batch).backward(inputs=weights)  # a loss may track the features too
            optimizer.step()
            average.update()
        with average.applied(), torch.no_grad():
            if (reached := (score or validate)(model.eval())) > best:
                best, best_epoch, best_step = reached, epoch, average.steps
                best_weights = copy.deepcopy(model.state_dict())
        if average.steps >= max(defaults.min_steps, best_step + defaults.patience):
            break
    model.load_state_dict(best_weights)
    return best_epoch


def descend(
    optimizer: torch.optim.Optimizer, loss: Callable[[int], Tensor], steps: int, *, anneal: bool = False
) -> None:
    """Take `steps` steps on `loss`, which is given the step's number. `anneal` lowers the rate to 0."""
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps) if anneal else None
    for step in range(steps):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
        if schedule:
            schedule.step()


@torch.no_grad()
def measure(model: nn.Module, batch: Batch, kind: OutputKind) -> tuple[float, float]:
    """Accuracy and loss, in eval mode."""
    logits = batch.logits(model.eval())
    return kind.agreement(kind.predict(logits), batch.labels), float(kind.loss(logits, batch.labels))


@torch.no_grad()
def accuracies(model: nn.Module, data: Dataset) -> dict[str, Any]:
    """For the notes of a model's folder. For a regression, accuracy is R²."""
    kind, test = output_kind(data), data.select(data.test)
    logits = test.logits(model.eval())
    return {
        "val_accuracy": measure(model, data.select(data.val), kind)[0],
        "accuracy": kind.agreement(kind.predict(logits), test.labels),
        "majority_rate": data.majority_rate,
        "metrics": kind.metrics(logits, test.labels),
    }


class _Average:
    """A moving average of a model's weights and batch norm statistics, which minibatches leave noisy."""

    def __init__(self, model: nn.Module, memory: int) -> None:
        self.steps, self._memory = 0, memory
        tensors = [*model.parameters(), *model.buffers()] if memory > 1 else []
        self._pairs = [(t.detach().clone(), t.detach()) for t in tensors if t.is_floating_point()]

    def update(self) -> None:
        self.steps += 1
        # Early on it spans only the last ninth of the steps, so that the random start is soon forgotten.
        share = 1 / min(self._memory, (8 + self.steps) / 9)
        for mean, live in self._pairs:
            mean.lerp_(live, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        for mean, live in self._pairs:
            held = live.clone()
            live.copy_(mean)
            mean.copy_(held)
