# What `find_package(hyperfuse)` finds. The PyTorch binding is the component `python`, not part of it.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/hyperfuse)

install(TARGETS hyperfuse EXPORT hyperfuse INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/hyperfuse TYPE INCLUDE)
install(EXPORT hyperfuse NAMESPACE hyperfuse:: FILE hyperfuse-targets.cmake DESTINATION ${package_dir})

configure_file(cmake/hyperfuse-config.cmake.in hyperfuse-config.cmake @ONLY)
# A program written for one release works with every later one.
write_basic_package_version_file(hyperfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/hyperfuse-config.cmake
  ${PROJECT_BINARY_DIR}/hyperfuse-config-version.cmake DESTINATION ${package_dir})
