"""Train one network on several processes, each of which sees a share of every batch.

    torchrun --standalone --nproc-per-node 2 examples/data_parallel.py

torch.distributed averages the gradients in place, through DLPack: with NCCL on GPUs, one for each
process, and with gloo on CPUs. Without torchrun, one process trains on whole batches.
"""

import argparse
import os

import torch
import torch.distributed as dist

import jitcore as jc
from jitcore import nn
from jitcore.opt import Adam

BATCH = 2**12


def target(x, y):
    return jc.sin(6 * x) * jc.cos(4 * y)


def averaged(array):
    """The mean of an array over all processes."""
    if not dist.is_initialized():
        return array
    tensor = array.torch()
    dist.all_reduce(tensor)
    return jc.from_dlpack(tensor).array / dist.get_world_size()


def train(steps, rank, ranks):
    # All processes draw the same weights, and the same gradients keep them equal.
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(), nn.Tanh(), nn.Linear(-1, 1))
    net = nn.pack(net.alloc(jc.TensorXf), layout="training")
    opt, share = Adam(0.01, net), jc.arange(jc.UInt32, rank, BATCH, ranks)
    for step in range(steps):
        rng = jc.PCG32(initstate=share + step * BATCH, initseq=share)
        x, y = 2 * rng.next_float32() - 1, 2 * rng.next_float32() - 1
        errors = jc.square(net(nn.CoopVec(x, y))[0] - target(x, y))
        loss = jc.sum(errors) * (ranks / BATCH)
        jc.backward(loss)
        for weights in opt.values():
            weights.grad = averaged(weights.grad)
        opt.step()
    return net, averaged(loss).item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--out", help="a safetensors file for the weights")
    parser.add_argument("--rendezvous", default="env://", help="how the processes find each other")
    args = parser.parse_args(argv)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if "RANK" in os.environ:
        on_gpu = jc.backend_v(jc.Float) is jc.JitBackend.CUDA
        if on_gpu:
            jc.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        transport = "nccl" if on_gpu else "gloo"
        dist.init_process_group(transport, args.rendezvous, rank=rank, world_size=ranks)
    net, loss = train(args.steps, rank, ranks)
    if rank == 0:
        print(f"loss {loss:.6f}")
        if args.out:
            net.save(args.out)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
