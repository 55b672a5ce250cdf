"""Score and time each decoding mode on a run's test texts: python benchmarks/answering.py RUN"""

import sys
import time
from pathlib import Path
from statistics import median

import eco_dist
from eco_dist.data.readers import Example
from eco_dist.generation.voting import DecodingConfig
from eco_dist.runs.record import read_predictions
from eco_dist.tasks.terms import normalize_text

DECODING_MODES = {
    "Greedy": DecodingConfig(),
    "Greedy, in the grammar": DecodingConfig("words"),
    "Vote": DecodingConfig(beams=4),
    "Vote, in the grammar": DecodingConfig("words", beams=4),
}
REPEAT_COUNT = 3


def main(run_directory: Path) -> None:
    examples = [Example(row["text"], row["gold"]) for row in read_predictions(run_directory)]
    texts, labels = [example.text for example in examples], [example.labels for example in examples]
    with eco_dist.load(run_directory) as model:
        engines, task = model.engines, model.task
        engines.create_generator().vote(texts[:2])  # loads the model
        seconds, predictions = {name: [] for name in DECODING_MODES}, {}
        for name in [*DECODING_MODES] * REPEAT_COUNT:  # interleaved, since the machine's speed drifts
            engines.decoding_config, start = DECODING_MODES[name], time.perf_counter()
            generator = engines.create_generator()
            predictions[name] = list(map(generator.build_prediction, generator.vote(texts)))
            seconds[name].append(time.perf_counter() - start)
    print("| Decoding | F1 | Failed answers | Invented terms | Seconds |\n|---|---|---|---|---|")
    for name, rows in predictions.items():
        answers = [row["labels"] for row in rows]
        invented_count = sum(
            normalize_text(label[field] or "") not in normalize_text(text)
            for text, answer in zip(texts, answers, strict=True)
            for label in answer
            for field in task.terms
        )
        failed_count = sum(row["status"] != "ok" for row in rows)
        f1 = task.measure(texts, labels, answers)["f1"]
        print(f"| {name} | {f1:.2f} | {failed_count} | {invented_count} | {median(seconds[name]):.1f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
