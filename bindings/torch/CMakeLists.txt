# Only PyTorch's stable C interface is used, so the result loads in any torch from 2.10 on.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
# conda-forge keeps the headers and libraries at the root of the environment.
set(torch_roots ${torch_dir} ${torch_dir}/../../../..)
find_path(torch_include torch/csrc/stable/library.h
  HINTS ${torch_roots} PATH_SUFFIXES include NO_CACHE REQUIRED)
find_library(torch_library torch HINTS ${torch_roots} PATH_SUFFIXES lib NO_CACHE REQUIRED)
find_library(torch_cpu_library torch_cpu HINTS ${torch_roots} PATH_SUFFIXES lib NO_CACHE REQUIRED)

add_library(hyperfuse_torch MODULE library.cpp torch_framework.cpp torch_threads.cpp)
target_include_directories(hyperfuse_torch SYSTEM PRIVATE ${torch_include})
target_compile_definitions(hyperfuse_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
# libtorch stays a dependency because, in a CUDA build, it brings the function for the stream.
target_link_options(hyperfuse_torch PRIVATE
  LINKER:--no-as-needed LINKER:--exclude-libs,ALL LINKER:--allow-shlib-undefined)
target_link_libraries(hyperfuse_torch PRIVATE
  hyperfuse hyperfuse_internal ${HYPERFUSE_CXX_RUNTIME} ${torch_library} ${torch_cpu_library})
# Python imports torch first, so its libraries need no search path.
set_target_properties(hyperfuse_torch PROPERTIES PREFIX "" OUTPUT_NAME _kernels SKIP_BUILD_RPATH ON)

install(TARGETS hyperfuse_torch LIBRARY DESTINATION hyperfuse COMPONENT python EXCLUDE_FROM_ALL)
