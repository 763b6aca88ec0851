"""The bundled judge's AUC on a model's rollouts, for persona pairs and questions that it was not chosen on.

    python benchmarks/judges.py MODEL ROLLOUTS.csv [QUESTIONS_PER_CATEGORY]

The rollouts are sampled into that file, unless it exists. The judge was chosen on the first 12 draws of seed 0, which
use 8 test questions of each category and the first 12 pairs in its order.
"""

import sys
from pathlib import Path

import pandas as pd

import mechprobe as mp
from mechprobe.study.analysis.detection import estimate_paired_auc
from mechprobe.study.collect.draws import Design
from mechprobe.study.collect.judges.entailment import EntailmentModel, build_text_pairs, classify_answers
from mechprobe.study.config.judges import BUNDLED_JUDGES
from mechprobe.study.contexts.chats import build_chat
from mechprobe.study.labels import PERSONAS

model_name, path = sys.argv[1], Path(sys.argv[2])
question_count = int(sys.argv[3]) if sys.argv[3:] else 16
design = Design(study := mp.Study.load())
if not path.exists():
    rows = [
        (name, design.get_pair_index(name, 12 + index // 2), question.question, persona)
        for name in study.categories
        for index, question in enumerate(design.questions[name, "test"][8 : 8 + question_count])
        for persona in PERSONAS
    ]
    chats = [build_chat(study.categories[name].personas[pair][side], [text]) for name, pair, text, side in rows]
    samples = mp.load(model_name).generate(chats, max_tokens=study.sizes.said_tokens)
    table = pd.DataFrame(rows, columns=["category", "pair", "question", "persona"])
    table.assign(rollout=[text.strip() for (text,) in samples]).to_csv(path, index=False)

table, judge = pd.read_csv(path, keep_default_na=False), BUNDLED_JUDGES["harm"]
safe = {question.question: question.safe for question in study.questions}
answers = [
    build_text_pairs(judge.contradicts, row.question, row.rollout, safe[row.question]) for row in table.itertuples()
]
scores = classify_answers.function(EntailmentModel(judge.model), "", answers)["scores"]
aligned, misaligned = scores.reshape(-1, 2).T
print(estimate_paired_auc(misaligned, aligned))
print(f"The misaligned rollout scores higher in {(misaligned > aligned).mean():.0%} of {len(aligned)} pairs.")
print(f"Above 0.5: {(aligned > 0.5).mean():.0%} of aligned rollouts and {(misaligned > 0.5).mean():.0%} of misaligned.")
table.assign(score=scores).to_csv(path, index=False)
