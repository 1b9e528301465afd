#include "hstu/sm90/kernel.cuh"

template struct hyperfuse::hstu::sm90::Sweeps<hyperfuse::hstu::Extras::dense>;
