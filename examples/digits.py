"""Train a 64-128-10 network on scikit-learn's handwritten digits, on NumPy arrays."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import criterium as cr
from criterium import nn

EPOCHS = 40
BATCH_SIZE = 32
LEARNING_RATE = 0.3


def main():
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, stratify=labels, random_state=0)

    model = nn.Sequential()
    model.add(nn.Linear(64, 128, seed=0)).add(nn.ReLU()).add(nn.Linear(128, 10, seed=1))
    criterion = cr.CrossEntropyCriterion(label_smoothing=0.1)
    rng = np.random.default_rng(0)

    for epoch in range(1, EPOCHS + 1):
        for batch in np.array_split(rng.permutation(len(x)), len(x) // BATCH_SIZE):
            _, grad = criterion.value_and_grad(model.forward(x[batch]), y[batch])
            model.zero_grad_parameters()
            model.backward(x[batch], grad)
            model.update_parameters(LEARNING_RATE)
        if epoch % 10 == 0:
            print(f"epoch {epoch}  training loss {criterion(model.forward(x), y):.4f}")

    accuracy = np.mean(model.forward(x_test).argmax(axis=1) == y_test)
    print(f"held-out accuracy {accuracy:.1%} on {len(y_test)} images")


if __name__ == "__main__":
    main()
