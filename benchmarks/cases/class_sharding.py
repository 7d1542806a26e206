"""An AdamW step on two gloo ranks, with the classes sharded, under DDP and under FSDP2.

The ranks are separate processes, so the harness records no peak memory. On Linux, this command
prints the bytes that they send, and their memory with a million classes (15 GB in all):

    python -m benchmarks.cases.class_sharding
"""

import multiprocessing
import re
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.harness.case import MLKERNELS, Benchmark, Case
from mlkernels import AsymmetricLoss, FusedMLDecoder, shard_classes, sharding

WORK, DDP, FSDP2 = "Class sharding, training step on two ranks", "DDP", "FSDP2"
WORLD_SIZE, BATCH_SIZE, TOKEN_COUNT, CHANNEL_COUNT = 2, 8, 49, 384
CLASS_COUNT, SIZES = 200_000, {"embed_dim": 256, "ffn_dim": 680}


def get_cases(suite):
    if suite == "cpu":
        yield Case(WORK, f"{CLASS_COUNT:,} classes, batch {BATCH_SIZE} per rank", build_steps)


def build_steps(setup):
    """Each provider's first step starts from the same weights, so their losses must agree."""
    ranks, providers = RankPool(), (MLKERNELS, DDP, FSDP2)
    for provider in providers:
        ranks.call("build_model", provider, CLASS_COUNT, SIZES)

    def run_step(provider):
        return torch.tensor(ranks.call("run_step", provider)).mean()

    steps = {provider: partial(run_step, provider) for provider in providers}
    return Benchmark(steps, has_peak_memory=False)


class RankPool:
    """Processes that run the methods of a `Rank`. They exit when this object is deleted."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self.directory, self.connections = tempfile.TemporaryDirectory(), []
        for rank in range(WORLD_SIZE):
            connection, child_connection = context.Pipe()
            args = rank, Path(self.directory.name, "store"), child_connection
            context.Process(target=serve_requests, args=args, daemon=True).start()
            child_connection.close()
            self.connections.append(connection)

    def call(self, method, *args):
        """Return each rank's result."""
        for connection in self.connections:
            connection.send((method, args))
        return [connection.recv() for connection in self.connections]


class Rank:
    """One rank's models, each with its optimizer and batch."""

    def __init__(self):
        self.mesh, self.states = init_device_mesh("cpu", (WORLD_SIZE,)), {}

    def build_model(self, provider, class_count, sizes, device="cpu"):
        """Return the bytes of the parameters other than the class weights."""
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        head = FusedMLDecoder(CHANNEL_COUNT, class_count, dropout=0.0, device=device, **sizes)
        decoder_bytes = sum(parameter.nbytes for parameter in head.decoder.parameters())
        if provider == FSDP2:
            model = fully_shard(head, mesh=self.mesh)
        elif provider == DDP:
            model = torch.nn.parallel.DistributedDataParallel(head, gradient_as_bucket_view=True)
        else:
            model = sharding.apply_ddp(shard_classes(head, self.mesh), gradient_as_bucket_view=True)
        optimizer = torch.optim.AdamW(sharding.split_param_groups(model.parameters()), fused=True)
        torch.manual_seed(1 + dist.get_rank())
        x = torch.randn(BATCH_SIZE, TOKEN_COUNT, CHANNEL_COUNT)
        self.states[provider] = model, optimizer, x, torch.randint(class_count, (BATCH_SIZE, 10))
        return decoder_bytes

    def run_step(self, provider):
        model, optimizer, x, positives = self.states[provider]
        loss = AsymmetricLoss()(model(x), positives=positives)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def count_sent_bytes(self, provider):
        """Return the bytes that one step writes to sockets, as the kernel counts them."""
        dist.barrier()
        start = read_process_counter("io", "wchar")
        self.run_step(provider)
        dist.barrier()
        return read_process_counter("io", "wchar") - start

    def get_peak_bytes(self):
        return 1024 * read_process_counter("status", "VmHWM")


def read_process_counter(file_name, key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self", file_name).read_text())[1])


def serve_requests(rank, store_path, connection):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=WORLD_SIZE)
    server = Rank()
    while True:
        try:
            method, args = connection.recv()
        except EOFError:
            return dist.destroy_process_group()
        connection.send(getattr(server, method)(*args))


def print_sent_bytes():
    ranks = RankPool()
    for provider in (MLKERNELS, DDP, FSDP2):
        decoder_bytes = max(ranks.call("build_model", provider, CLASS_COUNT, SIZES))
        for _ in range(2):  # DDP rebuilds its buckets in the second step.
            ranks.call("run_step", provider)
        sent_bytes = max(ranks.call("count_sent_bytes", provider))
        # On two ranks, averaging the decoder's gradients sends their size once.
        print(
            f"{provider}: a rank sends {sent_bytes / 1e6:.2f} MB in a step, "
            f"{(sent_bytes - decoder_bytes) / 1e6:.2f} MB beyond the decoder's gradients"
        )


def print_peak_memory(class_count=1_000_000):
    ranks = RankPool()
    initial_bytes = ranks.call("get_peak_bytes")
    ranks.call("build_model", MLKERNELS, class_count, {}, "meta")
    losses = [ranks.call("run_step", MLKERNELS)[0] for _ in range(3)]
    print(f"{class_count:,} classes at the default sizes: losses {[round(x) for x in losses]}")
    for rank, peak_bytes in enumerate(ranks.call("get_peak_bytes")):
        print(
            f"rank {rank}: peak resident memory {peak_bytes / 1e9:.2f} GB, "
            f"{initial_bytes[rank] / 1e9:.2f} GB of it before the model"
        )


if __name__ == "__main__":
    print_sent_bytes()
    print_peak_memory()
