"""The command line with one fault or probe planted, chosen by the variable PLANT.

Spawned ranks import this file again, so what it plants reaches them too.
"""

import os
import resource
import signal

import torch
import torch.distributed as dist

from earful import atomic
from earful.cli.main import main
from earful.models.transformer import TransformerLayer
from earful.objectives.quantiser import GumbelQuantiser
from earful.training.step import Stepper

now = {"update": 0}


def wrap(owner, name):
    """Replace a function by one that gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def on_last_rank():
    return not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1


def save_first_gradient(path):
    @wrap(Stepper, "apply")
    def _(apply, self, *args):
        if now["update"] == 1 and self.world.is_main:
            torch.save({name: p.grad.clone() for name, p in self.parameters.items()}, path)
        apply(self, *args)


def plain_mean(path):
    """What most trainers do: each rank divides by its own count, and DDP averages."""
    save_first_gradient(path)

    @wrap(Stepper, "accumulate")
    def _(accumulate, self, batches, count):
        return accumulate(self, batches, self.world.size * sum(batch.targets.count for batch in batches))


def overflow(direction):
    """From update 4, on the last rank, in the feed-forward block of the second layer."""

    @wrap(Stepper, "__init__")
    def _(init, self, *args):
        init(self, *args)
        expand = self.objective.backbone.encoder.layers[1].expand

        @wrap(expand, "forward")
        def _(forward, x):
            y = forward(x)
            if now["update"] < 4 or not on_last_rank() or not expand.training:
                return y
            # The square root is finite at 0, and its slope is not.
            return y * 1e30 * 1e30 if direction == "forward" else y + (y - y.detach()).sqrt()


def collapse():
    @wrap(GumbelQuantiser, "forward")
    def _(forward, self, *args):
        self.scorer.bias.data[:: self.codebook.size(1)] = 1000
        return forward(self, *args)


def constant_predictions():
    @wrap(TransformerLayer, "forward")
    def _(forward, *args):
        return forward(*args) * 0 + 1


def die(how):
    @wrap(TransformerLayer, "forward")
    def _(forward, *args):
        if now["update"] == 3 and on_last_rank():
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("the real cause")
        return forward(*args)


def killed_while_saving(number, moment):
    """SIGKILL in the `number`th save: half-way through the file, or before its other names exist."""
    saves = []

    @wrap(torch, "save")
    def _(save, checkpoint, file):
        save(checkpoint, file)
        saves.append(file)
        if len(saves) == int(number) and moment == "writing":
            file.truncate(file.tell() // 2)
            os.killpg(0, signal.SIGKILL)

    @wrap(atomic, "link")
    def _(link, *args):
        if len(saves) == int(number):
            os.killpg(0, signal.SIGKILL)
        link(*args)


def full_disk():
    """From update 4 the system refuses to let any file grow past 50 kB."""

    @wrap(Stepper, "apply")
    def _(apply, *args):
        if now["update"] == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        apply(*args)


if plant := os.environ.get("PLANT"):
    name, *arguments = plant.split(" ")
    globals()[name](*arguments)

    @wrap(Stepper, "update")
    def _(update, self, *args):
        now["update"] = self.objective.clock.progress.updates + 1
        return update(self, *args)


if __name__ == "__main__":
    main()
