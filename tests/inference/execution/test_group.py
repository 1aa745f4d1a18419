import pytest
import torch

from replique.inference.config import WorkerConfig
from replique.inference.execution.graphs import Graphs
from replique.inference.execution.group import join_group
from replique.inference.execution.ranks import Followers
from replique.inference.replica import Replica


@pytest.mark.gpu
@pytest.mark.timeout(200)
def test_a_group_whose_collectives_are_in_graphs_starts_and_stops_twenty_times(tiny_model, caplog):
    """With one rank, since NCCL refuses two on one GPU."""
    config = WorkerConfig(str(tiny_model), device="cuda", max_num_seqs=2, kv_cache_tokens=2048)
    replica = Replica(config, progress=False)
    for _ in range(20):
        replica.followers = Followers(config, tiny_model)
        rendezvous = replica.followers.rendezvous
        replica.group = group = join_group(rendezvous, rank=0, size=1, own_gpu=True)

        def collectives(slots, positions, spans, group=group):
            return group.gather(group.broadcast(positions[:, None].float()))

        replica.shard._graphs = graphs = Graphs(collectives, replica.device, 4, spare_slot=0)
        values = torch.randint(99, (4,), dtype=torch.int32, device="cuda")
        assert graphs.replay(values, values, values[:0]).flatten().tolist() == values.tolist()
        replica.end_ranks()
        assert not rendezvous.parent.exists()
    assert "did not close" not in caplog.text
