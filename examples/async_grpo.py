"""Asynchronous GRPO (Shao et al. 2024) on a toy language task: to spell a word backwards.

The roles of a large run each have a process here, and share nothing but one table:

    generators  write GROUP_SIZE completions of a prompt as one episode, with no reward yet
    a grader    finds completions that have no reward, and writes theirs into them
    two ranks   train on half of each batch, under torch.distributed; rank 0 draws and publishes

The table sees to it that no group is trained on before it is graded, more than MAX_STALENESS
versions after its policy, or more than MAX_USES times. Each rank asserts that of every batch.

    python examples/async_grpo.py    # needs torch
"""

import argparse
import itertools
import multiprocessing
import multiprocessing.connection
import os
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import apex_replay as ar
from apex_replay_server import Server

LETTERS = "abcd"
END = len(LETTERS)  # the token that ends a text, and pads it
MAX_TOKENS = 4
WORDS = ["".join(word) for length in (2, 3) for word in itertools.product(LETTERS, repeat=length)]

GENERATORS = 2
RANKS = 2
GROUP_SIZE = 8
BATCH_GROUPS = 16
MAX_STALENESS = 2
MAX_USES = 2
CAPACITY = 2048  # completions; the groups that grew too old to be drawn leave in trims
LEARNING_RATE = 1e-2
CLIP = 0.2
ENTROPY_BONUS = 0.15
REPORT_EVERY = 25
POLL_S = 0.01


def encode(words: list[str]) -> torch.Tensor:
    rows = [[LETTERS.index(letter) for letter in word] for word in words]
    return torch.tensor([row + [END] * (MAX_TOKENS - len(row)) for row in rows])


def decode(tokens: np.ndarray) -> str:
    return "".join(LETTERS[token] for token in itertools.takewhile(lambda t: t != END, tokens))


def score(prompt: str, completion: str) -> float:
    """The fraction of places at which the completion has the reversed prompt's letter."""
    right = sum(a == b for a, b in zip(completion, reversed(prompt), strict=False))
    return right / max(len(prompt), len(completion))


class Policy(nn.Module):
    """A tiny language model: the next token, from the prompt and the tokens so far."""

    def __init__(self) -> None:
        super().__init__()
        inputs = 2 * MAX_TOKENS * (END + 1)
        self.layers = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, END + 1))

    def forward(self, prompts: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Log-probabilities, (rows, MAX_TOKENS, vocabulary). Place t sees the tokens before t."""
        prompt = nn.functional.one_hot(prompts, END + 1).flatten(1)
        is_earlier = torch.ones(MAX_TOKENS, MAX_TOKENS).tril(-1)[:, :, None]
        prefix = (nn.functional.one_hot(tokens, END + 1)[:, None] * is_earlier).flatten(2)
        inputs = torch.cat([prompt[:, None].expand_as(prefix), prefix], dim=2)
        return self.layers(inputs).log_softmax(dim=2)

    @torch.no_grad()
    def complete(self, words: list[str], is_greedy: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """MAX_TOKENS tokens for each word, and their log-probabilities."""
        prompts = encode(words)
        tokens = torch.zeros_like(prompts)
        for place in range(MAX_TOKENS):
            logprobs = self(prompts, tokens)
            odds = logprobs[:, place].exp()
            tokens[:, place] = odds.argmax(dim=1) if is_greedy else odds.multinomial(1)[:, 0]
        return tokens.numpy(), logprobs.gather(2, tokens[:, :, None])[:, :, 0].numpy()


def generate(address: str, seed: int) -> None:
    """With each version that it sees, makes its share of a batch, while the trainer goes on."""
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    policy = Policy()
    groups = BATCH_GROUPS // GENERATORS
    newest = None
    with ar.Client(address) as client:
        while True:
            if not (params := client.fetch_params(newer_than=newest)):
                time.sleep(POLL_S)
                continue
            newest = params.version
            policy.load_state_dict(params.to("cpu").data)
            prompts = rng.choice(WORDS, groups).repeat(GROUP_SIZE).tolist()
            tokens, logprobs = policy.complete(prompts)
            completions = [decode(row) for row in tokens]
            stops = [len(text) + 1 for text in completions]  # with the END
            rows = {
                "prompt": prompts,
                "completion": completions,
                "tokens": ar.Ragged([row[:n] for row, n in zip(tokens, stops, strict=True)]),
                "logprobs": ar.Ragged([row[:n] for row, n in zip(logprobs, stops, strict=True)]),
                "version": np.full(len(prompts), params.step),
                "reward": np.zeros(len(prompts), np.float32),
                "graded": np.zeros(len(prompts), bool),
            }
            client.insert(rows, episode=np.arange(groups).repeat(GROUP_SIZE), last=True)


def grade(address: str) -> None:
    """Stands for a reward model, or for tests that run in a sandbox."""
    texts = ["prompt", "completion"]
    with ar.Client(address) as client:
        while True:
            # A page holds more than the table, so all of a group's rewards go in one write.
            for rows in client.scan(page=2 * CAPACITY, fields=texts, where={"graded": False}):
                rewards = np.float32([*map(score, rows.data["prompt"], rows.data["completion"])])
                client.write(rows.key, {"reward": rewards, "graded": np.ones(len(rows), bool)})
            time.sleep(POLL_S)


def grpo_loss(model: nn.Module, groups: ar.Batch) -> torch.Tensor:
    """PPO's clipped loss, in which a completion's advantage is its reward beside its group's."""
    reward = groups.reward  # (groups, GROUP_SIZE)
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    advantage = advantage.reshape(-1, 1)
    # These have a row for each completion.
    prompts = encode(groups.prompt.ravel().tolist())
    tokens = groups.tokens.padded(END, MAX_TOKENS)
    old = groups.logprobs.padded(0, MAX_TOKENS)
    mask = torch.arange(MAX_TOKENS) < groups.tokens.lengths[:, None]
    logprobs = model(prompts, tokens)
    ratio = (logprobs.gather(2, tokens[:, :, None])[:, :, 0] - old).exp()
    gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(logprobs.exp() * logprobs).sum(dim=2)
    return -(gain + ENTROPY_BONUS * entropy)[mask].mean()


class Feeder:
    """Rank 0's side of the table: it publishes each version, draws its batch, and reports."""

    def __init__(self, address: str) -> None:
        # Prefetching gains nothing, since each batch has a filter of its own.
        self.learner = ar.Learner(
            address, batch_size=BATCH_GROUPS, window=ar.Episode(), replace=False, prefetch=0
        )
        self.uses = Counter[int]()  # by key, counted here so as not to trust the table's count
        self.ages = Counter[int]()

    def next_parts(self, policy: Policy, version: int) -> list[ar.Batch]:
        """Whole groups for each rank."""
        self.learner.publish(policy.state_dict(), step=version)
        where = {"version": (version - MAX_STALENESS, None), "graded": True}
        batch = self.learner.sample(where=where)
        self.uses.update(batch.key.tolist())
        assert batch.uses.tolist() == [self.uses[key] for key in batch.key.tolist()]
        self.ages.update((version - batch.version[:, 0]).tolist())
        if version % REPORT_EVERY == 0:
            reward = batch.reward.mean()
            print(f"version {version:3}  reward {reward:.2f}  {exam(policy)}", flush=True)
        return [batch[rank::RANKS] for rank in range(RANKS)]

    def finish(self, policy: Policy) -> None:
        self.learner.close()
        print("draws by staleness:", dict(sorted(self.ages.items())))
        print("groups by uses:", dict(sorted(Counter(self.uses.values()).items())))
        print("at the end:", exam(policy), flush=True)


def exam(policy: Policy) -> str:
    tokens, _ = policy.complete(WORDS, is_greedy=True)
    right = sum(decode(row) == word[::-1] for row, word in zip(tokens, WORDS, strict=True))
    return f"spells {right} of {len(WORDS)} words"


def train(address: str, rank: int, meeting: str, updates: int, seed: int) -> None:
    torch.manual_seed(seed)
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=RANKS)
    policy = Policy()
    model = nn.parallel.DistributedDataParallel(policy)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    feeder = Feeder(address) if rank == 0 else None
    for version in range(updates):
        received = [None]
        dist.scatter_object_list(received, feeder and feeder.next_parts(policy, version))
        groups = received[0].to("cpu")
        assert groups.graded.all()
        assert (version - groups.version).max() <= MAX_STALENESS
        assert groups.uses.max() <= MAX_USES
        optimizer.zero_grad()
        grpo_loss(model, groups).backward()  # which averages the ranks' gradients
        optimizer.step()
    if feeder:
        feeder.finish(policy)
    dist.destroy_process_group()


def main(updates: int, seed: int) -> None:
    # The children inherit these: one thread each, and the ranks talk over loopback.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=socket.if_indextoname(1))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # imported once, not five times
    table = {"sampler": "uniform", "capacity": CAPACITY, "max_uses": MAX_USES}
    with (
        Server(port=0, writable=["reward", "graded"], **table) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        address = server.address
        meeting = Path(folder, "ranks").as_uri()
        jobs = [(train, (address, rank, meeting, updates, seed)) for rank in range(RANKS)]
        jobs += [(generate, (address, GENERATORS * seed + n)) for n in range(GENERATORS)]
        jobs += [(grade, (address,))]
        processes = [context.Process(target=job, args=args, daemon=True) for job, args in jobs]
        for process in processes:
            process.start()
        try:
            # Only the ranks ever finish. If any process fails, the others would wait for it.
            while any(process.exitcode is None for process in processes[:RANKS]):
                multiprocessing.connection.wait([p.sentinel for p in processes if p.is_alive()], 1)
                if any(process.exitcode for process in processes):
                    raise SystemExit("a process has failed; see its error above")
        finally:
            for process in processes:
                process.terminate()
                process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    main(arguments.updates, arguments.seed)
