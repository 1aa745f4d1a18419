"""Complete one shard of a file of {"prompt": ...} lines. See generate.sbatch."""

import argparse
import json
from itertools import islice
from pathlib import Path

from replique import Engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("results", type=Path, help="a folder, for one file a shard")
    parser.add_argument("--shard", type=int, default=0)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--tp-size", type=int, default=1)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    arguments = parser.parse_args()

    # Part of an array, submitted again, is a smaller array, and would divide the prompts anew.
    way_out = "submit the whole array again, or one task with --shard I --shards N"
    if not 0 <= arguments.shard < arguments.shards:
        parser.error(f"shard {arguments.shard} is not one of {arguments.shards}; {way_out}")
    for path in arguments.results.glob("[0-9]*-of-[0-9]*.jsonl"):
        if not path.stem.endswith(f"-of-{arguments.shards}"):
            parser.error(f"{path} is from an array of another size; {way_out}")

    destination = arguments.results / f"{arguments.shard}-of-{arguments.shards}.jsonl"
    if destination.exists():  # A requeued task that had already finished.
        return
    with arguments.prompts.open(encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        share = islice(lines, arguments.shard, None, arguments.shards)
        prompts = {number: json.loads(line)["prompt"] for number, line in share}

    outputs = []
    if prompts:
        sampling = {"temperature": 0, "max_new_tokens": arguments.max_new_tokens}
        with Engine(model_path=arguments.model, tp_size=arguments.tp_size) as engine:
            outputs = engine.generate(list(prompts.values()), sampling)

    arguments.results.mkdir(parents=True, exist_ok=True)
    unfinished = destination.with_suffix(".partial")
    with unfinished.open("w") as file:
        for number, output in zip(prompts, outputs, strict=True):
            print(json.dumps({"line": number, "text": output["text"]}), file=file)
    unfinished.rename(destination)


if __name__ == "__main__":
    main()
