import numpy as np
import tensorflow as tf

from ffm_model.models.tasks.binary import Binary


def test_loss_is_both_the_signed_logistic_loss_and_two_class_softmax():
    logits = tf.Variable([-30.0, -2.0, 0.0, 0.7, 30.0] * 2, dtype=tf.float64)
    labels = np.repeat([0.0, 1.0], 5)
    with tf.GradientTape(persistent=True) as tape:
        actual = Binary().loss(logits, labels)
        signed = tf.math.log1p(tf.exp(-(2 * labels - 1) * logits))
        class_logits = tf.stack([1.5 - logits / 2, 1.5 + logits / 2], axis=1)
        softmax = tf.nn.sparse_softmax_cross_entropy_with_logits(labels.astype(int), class_logits)
    for expected in (signed, softmax):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
        np.testing.assert_allclose(
            tape.gradient(actual, logits), tape.gradient(expected, logits), atol=1e-12
        )
