# A toolchain file for a library that loads wherever manylinux_2_28 wheels do: glibc 2.28, and the
# libstdc++ of GCC 7. `make toolchain` installs what it names.
cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH checkout)
set(toolchain ${checkout}/build/toolchain)

set(CMAKE_CXX_COMPILER ${toolchain}/compilers/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_C_COMPILER ${toolchain}/compilers/bin/x86_64-conda-linux-gnu-gcc)
set(CMAKE_CUDA_COMPILER ${toolchain}/compilers/bin/nvcc)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CUDAToolkit_ROOT ${toolchain}/compilers/targets/x86_64-linux)
set(CMAKE_CXX_FLAGS_INIT -ffile-prefix-map=${checkout}/=)
# conda-forge's own specs would write this folder's path into the library.
set(CMAKE_MODULE_LINKER_FLAGS_INIT -specs=builtin.specs)

# As in the manylinux images, the system's libstdc++ gives what it has, exceptions above all, and
# only the newer functions are linked in. They come before libtorch, which exports its own copies.
set(HYPERFUSE_CXX_RUNTIME ${toolchain}/runtime/lib/libstdc++.so.6 -l:libstdc++.a)
