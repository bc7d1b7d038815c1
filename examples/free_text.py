"""Free text goes through a scikit-learn vectoriser, beside columns that jaxens takes as they are.

The reviews are made up: a few words carry the verdict, among many that do not.
"""

import numpy as np
import pandas as pd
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
train, test = slice(1000), slice(1000, None)

# The vectoriser's matrix is sparse, and as wide as the vocabulary. A few dense columns suit trees better.
topics = make_pipeline(TfidfVectorizer(), TruncatedSVD(10, random_state=0).set_output(transform="pandas"))
topics.fit(reviews.text[train])

for name, X in {
    "without the text": reviews[["shop"]],
    "with the text": reviews[["shop"]].join(topics.transform(reviews.text)),
}.items():
    print(f"{name:16} accuracy {Classifier().fit(X[train], is_happy[train]).score(X[test], is_happy[test]):.3f}")
