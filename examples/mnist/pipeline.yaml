# Which digit is this? MNIST (Yann LeCun, Corinna Cortes and Christopher Burges, from NIST's samples).
# data/ holds the four IDX files as published; `run.py` reads them elsewhere, or downloads Keras's copy.
name: mnist
sources:
  - arrays: {image: data/train-images-idx3-ubyte.gz, label: data/train-labels-idx1-ubyte.gz}
  - arrays: {image: data/t10k-images-idx3-ubyte.gz, label: data/t10k-labels-idx1-ubyte.gz}
    split: test       # early stopping looks only at the twentieth of the training images that is held out
split: {eval: 0.05}
label: {column: label, task: multiclass}
features:
  image: {type: image, shape: [28, 28, 1]}
dataset: {shards_per_partition: 10}
model: {type: cnn}
train: {epochs: 3}
