"""What scoring keeps of a classifier's logits: a few numbers an image, however many classes there are."""

import numpy as np
from torch import Tensor

from uapforge.core.tasks.single_label.losses import lead
from uapforge.core.tasks.task import Answers, entropy_of

_RECORD = np.dtype([("class", np.int64), ("confidence", np.float32), ("entropy", np.float32), ("lead", np.float32)])
"""`lead` is that of the top logit over the second."""


def answers_of(logits: Tensor) -> Answers:
    probabilities, classes = logits.softmax(1), logits.argmax(1)
    columns = (classes, probabilities.amax(1), entropy_of(probabilities), lead(logits, classes))
    return np.asarray(np.rec.fromarrays([column.cpu().numpy() for column in columns], _RECORD))
