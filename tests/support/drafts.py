"""Models that draft: an MTP layer for a tiny Qwen3.5, and its guesses by transformers' layers."""

import copy

from tests.support.saved import disturb, save_qwen3_5


def _mtp_module(config):
    """transformers has no MTP layer, but it has the block that one is made of."""
    import torch
    from transformers import AutoModel

    config = copy.deepcopy(config.get_text_config())
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    mtp = AutoModel.from_config(config).float()
    del mtp.embed_tokens
    mtp.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    mtp.pre_fc_norm_embedding, mtp.pre_fc_norm_hidden = (copy.deepcopy(mtp.norm) for _ in range(2))
    return disturb(mtp).to(torch.bfloat16).float().eval()


def save_with_mtp(folder, **settings):
    from safetensors.torch import load_file, save_file
    from transformers import AutoConfig

    path = save_qwen3_5(folder, **settings) / "model.safetensors"
    mtp = _mtp_module(AutoConfig.from_pretrained(folder)).state_dict()
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    tensors |= {f"mtp.{name}": each.bfloat16() for name, each in mtp.items()}
    save_file(tensors, path, {"format": "pt"})
    return folder


def mtp_guesser(folder):
    """A function from tokens and a count to that many greedy guesses, made without any cache."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mtp = _mtp_module(model.config)

    @torch.no_grad()
    def guess(tokens, count):
        ids = torch.tensor([tokens])
        states = model.model(ids[:, :-1], use_cache=False).last_hidden_state
        for _ in range(count):
            embedded = mtp.pre_fc_norm_embedding(model.model.embed_tokens(ids[:, 1:]))
            joined = mtp.fc(torch.cat([embedded, mtp.pre_fc_norm_hidden(states)], -1))
            last = mtp(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            states = torch.cat([states, last], 1)
            ids = torch.cat([ids, model.lm_head(last).argmax(-1)], 1)
        return tuple(ids[0, len(tokens) :].tolist())

    return guess
