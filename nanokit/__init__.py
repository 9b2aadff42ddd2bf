"""What nobody hacks, one job a file. Nothing here imports a script or runs a model.

flags, origin, resume      the command line, and what it takes from a checkpoint
run, folder, logs          a run's progress, its folder and its logs
models, exports, granite   what is loaded, and what goes out
steps, muon, speed         the order of examples and the rate, an optimizer, and tricks that suit any model
hooks                      changing a stock module for one call, in one thread
console, paths             progress and stopping, and what a path stands for
read/, prepare/, score/    users' files, each method's way from there to examples, and metrics
released                   only for earlier releases
"""
