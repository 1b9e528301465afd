# Each release's own C++ example, built against today's library. It checks its results itself.
file(GLOB programs CONFIGURE_DEPENDS */program.cpp)
foreach(program ${programs})
  cmake_path(GET program PARENT_PATH folder)
  cmake_path(GET folder FILENAME release)
  add_executable(release_${release} ${program})
  target_link_libraries(release_${release} PRIVATE hyperfuse::hyperfuse)
  add_test(NAME release_${release} COMMAND release_${release})
endforeach()
