import dataclasses
import functools
import itertools
import random
import subprocess
import sys

import pytest

from shrink.pass_api import BlockOption, ScheduleOptions
from shrink.pass_api.costs import Chain, LayerProfile, NodeCost, Spans
from shrink.pass_api.schedules import ParetoPoint
from shrink.planner import solver
from shrink.planner.candidates import list_candidates
from shrink.planner.solver import FirstBlock, Solver
from shrink.runtime.plan import Block


def front_of(spans, replayable):
    """With gradient checkpoints over the nodes in `replayable`."""

    def checkpoints(start, stop, inner):
        if all(index in replayable for index in range(start, stop)):
            again = spans.forward(start, stop)
            points = [
                ParetoPoint(peak, seconds + again, (Block("recompute", start, stop, blocks),))
                for peak, seconds, blocks in inner()
            ]
            yield FirstBlock(spans.plain(start, stop).live_out, points)

    return Solver(spans, lambda start, stop: (), checkpoints).pareto_front(
        0, len(spans.chain.nodes)
    )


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


def every_point(spans):
    """The peak and time of every partition into plain and recomputed blocks, nested too."""

    @functools.cache
    def ways(start, stop):
        found = {(spans.plain(start, stop).peak, spans.seconds(start, stop))}
        for cut in range(start + 1, stop):
            plain, again = spans.plain(start, cut), spans.forward(start, cut)
            firsts = [(plain.peak, plain.retained, spans.seconds(start, cut))]
            firsts += [(peak, plain.live_out, time + again) for peak, time in ways(start, cut)]
            for (peak, kept, time), (later, rest) in itertools.product(firsts, ways(cut, stop)):
                found.add((max(peak, kept + later), round(time + rest, 9)))
        return found

    return ways(0, len(spans.chain.nodes))


@pytest.mark.parametrize("seed", range(20))
def test_the_front_is_within_five_percent_of_exhaustive_search(seed):
    spans = random_spans(8, seed)
    front = front_of(spans, range(8))
    for peak, seconds in every_point(spans):
        assert any(way.peak <= 1.05 * peak and way.seconds <= 1.001 * seconds for way in front)


def test_a_long_chain_is_nested_to_get_below_one_level_of_checkpoints():
    nodes = [
        NodeCost((i,), (i + 1,), (i,), forward_seconds=1, backward_seconds=2) for i in range(36)
    ]
    sizes = dict.fromkeys(range(1, 37), 1.0)
    spans = Spans(Chain(nodes, sizes, frozenset(sizes), frozenset([36]), 1), [0] * 36)
    front = front_of(spans, range(36))
    flat = [way for way in front if not any(block.inner for block in way.blocks)]
    assert front[0].blocks == () and flat[-1].peak <= 2 * 36**0.5 + 2
    assert front[-1].peak < 0.7 * flat[-1].peak


def test_a_pass_is_asked_only_about_its_own_nodes_and_is_credited_with_its_blocks():
    class Anywhere(ScheduleOptions):
        nodes = frozenset(range(12)) - {5}
        describe = None

        def blocks(self, costs, start, stop):
            peak, seconds = costs.spans.plain(start, stop).peak, costs.spans.seconds(start, stop)
            yield BlockOption(Block("recompute", start, stop), peak, 1.3 * seconds)

    chain = random_spans(12, 0).chain
    profile = LayerProfile(chain, dataclasses.replace(chain, rows=2), 2, 0, 1, 0, 1)
    plain, *others = list_candidates(profile, {"mine": Anywhere()}, False)
    blocks = [block for candidate in others for block in candidate.schedule.blocks]
    assert blocks and not any(block.start <= 5 < block.stop for block in blocks)
    assert not plain.passes and all(candidate.passes == {"mine"} for candidate in others)


def test_every_attention_layer_of_a_deep_model_gets_its_block():
    count, heavy = 240, range(3, 240, 8)
    nodes = [NodeCost((i,), (i + 1,), (i,), 1000 * (i in heavy), 0, 0, 1, 2) for i in range(count)]
    sizes = dict.fromkeys(range(1, count + 1), 1)
    spans = Spans(Chain(nodes, sizes, frozenset(sizes), frozenset([count]), 1), [0] * count)

    def chunks(start, stop):
        if start in heavy and stop == start + 1:
            yield FirstBlock(2, [ParetoPoint(10, 4, (Block("chunk", start, stop),))])

    cuts = [cut for index in heavy for cut in (index, index + 1)]
    least = Solver(spans, chunks, lambda *_: (), cuts, minor=cuts).pareto_front(0, count)[-1]
    assert [block.start for block in least.blocks] == list(heavy) and least.peak < 1000


def test_ten_times_the_layers_takes_no_more_than_twenty_times_the_work(monkeypatch):
    def work(count):
        spans, seen = random_spans(count, 0), []
        monkeypatch.setattr(spans, "_bytes", counting(spans._bytes, seen))
        with monkeypatch.context() as patch:
            patch.setattr(solver, "ParetoPoint", counting(solver.ParetoPoint, seen))
            front_of(spans, range(count))
        return len(seen)

    def counting(function, seen):
        return lambda *arguments: seen.append(None) or function(*arguments)

    assert work(400) < 20 * work(40)


def test_the_planner_loads_no_tensorflow():
    code = "import sys, shrink.planner.choice, shrink.cli; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
