"""Free text goes through a scikit-learn vectoriser, beside columns that jaxens takes as they are.

The reviews are made up: a few words carry the verdict, among many that do not.
"""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

from jaxens.sklearn import Classifier

rng, n = np.random.default_rng(0), 1500
FILLER = ["the", "box", "came", "today", "with", "a", "lid", "and", "two", "parts", "for", "my", "kitchen"]
VERDICTS = ["broken", "late", "flimsy", "noisy"], ["sturdy", "quick", "quiet", "lovely"]
is_happy = rng.random(n) < 0.5
words = [[*rng.choice(FILLER, 8), *rng.choice(VERDICTS[int(each ^ (rng.random() < 0.05))], 2)] for each in is_happy]
reviews = pd.DataFrame(
    {
        "text": [" ".join(rng.permutation(each)) for each in words],
        "shop": np.where(rng.random(n) < 0.35 + 0.3 * is_happy, "high street", "online"),
    }
)

# The vectoriser's matrix is sparse, and as wide as the vocabulary. A few dense columns suit trees better.
topics = make_pipeline(TfidfVectorizer(), TruncatedSVD(10, random_state=0))
with_text = make_column_transformer((topics, "text"), remainder="passthrough")
without_text = make_column_transformer(("drop", "text"), remainder="passthrough")

for name, columns in ("without the text", without_text), ("with the text", with_text):
    pipeline = make_pipeline(columns.set_output(transform="pandas"), Classifier()).fit(reviews[:1000], is_happy[:1000])
    print(f"{name:16} accuracy {pipeline.score(reviews[1000:], is_happy[1000:]):.3f}")
