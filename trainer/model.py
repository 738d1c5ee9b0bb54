"""The network that a run's settings and encoding describe."""

import torch

from pathgcn.nn import PathGCN
from pathgcn.trainer.records import Encoding, ResolvedSettings, StateDict
from pathgcn.trainer.tasks.heads import HEADS

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def build_model(
    settings: ResolvedSettings, encoding: Encoding, *, training: bool = False, recompute: bool = False
) -> PathGCN:
    """The initial weights depend only on `settings.seed`. Evaluation always computes in float32."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        return _create_network(settings, encoding, training, recompute)


def restore_model(settings: ResolvedSettings, encoding: Encoding, weights: StateDict) -> PathGCN:
    """A model in evaluation mode that takes over `weights`. It uses no random generator, which threads would share."""
    with torch.device("meta"):
        model = _create_network(settings, encoding, training=False, recompute=False)
    model.load_state_dict(weights, assign=True)
    return model


def _create_network(settings: ResolvedSettings, encoding: Encoding, training: bool, recompute: bool) -> PathGCN:
    model = PathGCN(
        encoding.input_width,
        settings.channels,
        len(encoding.classes),
        settings.layers,
        length=settings.walk_length,
        count=settings.walks,
        variant=settings.variant,
        block=settings.block,
        dropout=settings.dropout,
        input_dropout=settings.input_dropout,
        dense_dropout=settings.dense_dropout,
        node_dropout=settings.node_dropout,
        alpha=settings.alpha,
        theta=settings.theta,
        readout=HEADS[encoding.level].get_readout(settings),
        recompute=recompute,
        activations=DTYPES[settings.precision] if training else None,
    )
    return model.train(training)
