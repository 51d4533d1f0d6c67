import functools
import itertools
import random
import subprocess
import sys

import pytest

from shrink.pass_api.costs import Chain, NodeCost, Spans
from shrink.planner import solver
from shrink.planner.solver import Solver


def random_spans(count, seed, skips=0.3):
    rng = random.Random(seed)
    nodes = []
    for index in range(count):
        skip = [rng.randrange(max(0, index - 6), index)] if index and rng.random() < skips else []
        inputs, seconds = (index, *skip), rng.uniform(0.1, 3)
        saved = rng.choice([inputs, (index + 1,), (*inputs, index + 1)])
        nodes.append(NodeCost(inputs, (index + 1,), saved, rng.choice([0, 40]), 0, 0, seconds, 2))
    sizes = {slot: rng.uniform(5, 100) for slot in range(1, count + 1)}
    return Spans(Chain(nodes, sizes, frozenset(sizes), frozenset([count]), 1), [0] * count)


def every_way(spans):
    """The peak and time of every partition into plain and recomputed blocks, nested too."""

    @functools.cache
    def ways(start, stop):
        found = {(spans.plain(start, stop).peak, spans.seconds(start, stop))}
        for cut in range(start + 1, stop):
            plain, again = spans.plain(start, cut), spans.forward(start, cut)
            firsts = [(plain.peak, plain.retained, spans.seconds(start, cut))]
            firsts += [(peak, plain.handed, time + again) for peak, time in ways(start, cut)]
            for (peak, kept, time), (later, rest) in itertools.product(firsts, ways(cut, stop)):
                found.add((max(peak, kept + later), round(time + rest, 9)))
        return found

    return ways(0, len(spans.chain.nodes))


@pytest.mark.parametrize("seed", range(20))
def test_the_front_is_within_five_percent_of_exhaustive_search(seed):
    spans = random_spans(8, seed)
    front = Solver(spans, range(8)).front(0, 8)
    for peak, seconds in every_way(spans):
        assert any(way.peak <= 1.05 * peak and way.seconds <= 1.001 * seconds for way in front)


def test_a_long_chain_is_nested_to_get_below_one_level_of_checkpoints():
    nodes = [
        NodeCost((i,), (i + 1,), (i,), forward_seconds=1, backward_seconds=2) for i in range(36)
    ]
    sizes = dict.fromkeys(range(1, 37), 1.0)
    spans = Spans(Chain(nodes, sizes, frozenset(sizes), frozenset([36]), 1), [0] * 36)
    front = Solver(spans, range(36)).front(0, 36)
    flat = [way for way in front if not any(block.inner for block in way.blocks)]
    assert front[0].blocks == () and flat[-1].peak <= 2 * 36**0.5 + 2
    assert front[-1].peak < 0.7 * flat[-1].peak


def test_a_node_that_cannot_run_twice_is_in_no_block():
    front = Solver(random_spans(12, 0), set(range(12)) - {5}).front(0, 12)
    blocks = [block for way in front for block in way.blocks]
    assert blocks and not any(block.start <= 5 < block.stop for block in blocks)


def test_ten_times_the_layers_takes_no_more_than_twenty_times_the_work(monkeypatch):
    def work(count):
        spans, seen = random_spans(count, 0), []
        monkeypatch.setattr(spans, "_bytes", counting(spans._bytes, seen))
        with monkeypatch.context() as patch:
            patch.setattr(solver, "ParetoPoint", counting(solver.ParetoPoint, seen))
            Solver(spans, range(count)).front(0, count)
        return len(seen)

    def counting(function, seen):
        return lambda *arguments: seen.append(None) or function(*arguments)

    assert work(400) < 20 * work(40)


def test_the_planner_loads_no_tensorflow():
    code = "import sys, shrink.planner.ladder, shrink.cli; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
