"""Tensors that are alive together never share a byte, and the others do."""

import itertools
import random

from clinfer.executable.memory_plan import Lifetime, plan_memory


def test_random_lifetimes():
    for seed in range(300):
        chance = random.Random(seed)
        alignment, reuse = chance.choice((1, 128, 512)), seed % 5 > 0
        firsts = chance.choices(range(20), k=chance.randint(0, 30))
        lives = [Lifetime(at, at + chance.choice((0, 1, 1, 2, 9)), chance.randint(1, 5000)) for at in firsts]
        limit = chance.choice((5120, 7001, 1 << 30))
        plan = plan_memory(dict(enumerate(lives)), alignment, reuse, limit)
        placed = [(plan.offsets[key], life) for key, life in enumerate(lives)]
        assert max(plan.buffers) <= limit
        for key, life in enumerate(lives):
            buffer, offset = plan.locate(key)
            assert offset % alignment == 0
            assert offset + life.nbytes <= plan.buffers[buffer]
        for (at, a), (other, b) in itertools.combinations(placed, 2):
            if not reuse or (a.first <= b.last and b.first <= a.last):
                assert at + a.nbytes <= other or other + b.nbytes <= at, seed
        live = [sum(life.nbytes for life in lives if life.first <= step <= life.last) for step in range(30)]
        assert plan.peak_live_bytes == max(live) <= plan.nbytes


def test_a_chain_needs_room_for_two():
    chain = {step: Lifetime(step, step + 1, 1024) for step in range(50)}
    assert plan_memory(chain, 128).nbytes == 2048
