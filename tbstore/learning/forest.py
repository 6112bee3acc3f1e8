"""Evaluates XGBoost's trees in NumPy. One call to XGBoost costs more than the rest of a cookie update."""

import numpy as np

from tbstore.db.queries.models import Json


class Forest:
    """All trees' nodes in flat arrays. A leaf is its own child, so that every tree takes the same number of steps."""

    def __init__(self, model: Json) -> None:
        """Read `model`, which is in XGBoost's JSON format."""
        trees = model["learner"]["gradient_booster"]["model"]["trees"]

        def concatenate_field(name: str, dtype: type) -> np.ndarray:
            return np.concatenate([tree[name] for tree in trees]).astype(dtype)

        node_counts = np.array([len(tree["left_children"]) for tree in trees])
        self._roots = node_counts.cumsum() - node_counts  # (n_trees,) The other arrays are (n_nodes,).
        left_child = concatenate_field("left_children", np.intp)
        is_leaf = left_child < 0
        # XGBoost stores a right child directly after the left one, and a leaf's value in the threshold's field.
        self._left_child = np.where(is_leaf, np.arange(len(left_child)), left_child + self._roots.repeat(node_counts))
        self._leaf_value = concatenate_field("split_conditions", np.float32)
        self._threshold = np.where(is_leaf, np.float32("inf"), self._leaf_value)
        self._input_index = concatenate_field("split_indices", np.intp)

        self._max_depth = 0
        split_nodes = self._roots[~is_leaf[self._roots]]
        while len(split_nodes):
            self._max_depth += 1
            children = np.append(self._left_child[split_nodes], self._left_child[split_nodes] + 1)
            split_nodes = children[~is_leaf[children]]

    def predict_margins(self, inputs: np.ndarray) -> np.ndarray:
        """Return the (n_rows,) sums of the leaves for `inputs` (n_rows, n_inputs), which has no missing values."""
        row_offsets = inputs.shape[1] * np.arange(len(inputs))[:, None]
        nodes = self._roots  # (n_rows, n_trees) after the first step.
        for _ in range(max(self._max_depth, 1)):
            goes_right = inputs.take(row_offsets + self._input_index.take(nodes)) >= self._threshold.take(nodes)
            nodes = self._left_child.take(nodes) + goes_right
        return self._leaf_value.take(nodes).sum(axis=1)
