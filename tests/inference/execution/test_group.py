import pytest
import torch

from replique.inference.execution.group import join_group


@pytest.mark.gpu
def test_nccl_collectives_replay_in_a_graph(tmp_path):
    """With one rank, since NCCL refuses two on one GPU."""
    group = join_group(tmp_path / "rendezvous", rank=0, size=1, own_gpu=True)
    x = torch.zeros(3, 8, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        group.gather(group.broadcast(x))
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        gathered = group.gather(group.broadcast(x))
        graph.capture_end()
    x.normal_()
    graph.replay()
    assert torch.equal(gathered, x)
    graph.reset()
    group.abort()
