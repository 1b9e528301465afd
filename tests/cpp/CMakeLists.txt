# An installed GoogleTest if there is one; otherwise it is downloaded.
include(FetchContent)
set(BUILD_GMOCK OFF)
set(INSTALL_GTEST OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
  URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7
  FIND_PACKAGE_ARGS NAMES GTest)
set(CMAKE_COMPILE_WARNING_AS_ERROR OFF)
FetchContent_MakeAvailable(googletest)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${HYPERFUSE_STRICT})

file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
add_executable(core_tests ${sources})
target_include_directories(core_tests PRIVATE .)
target_link_libraries(core_tests PRIVATE hyperfuse hyperfuse_internal GTest::gtest_main)
if(HYPERFUSE_CUDA)
  target_link_libraries(core_tests PRIVATE CUDA::cudart_static)
endif()
add_test(NAME core_tests COMMAND core_tests)
