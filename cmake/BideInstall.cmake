# What goes into the wheel beside the Python files. abseil comes along, since Debian has it only as shared libraries.
install(TARGETS bide_python DESTINATION bide)
install(TARGETS bide_compiler DESTINATION bide/lib)
install(TARGETS bide_torch RUNTIME_DEPENDENCY_SET shared_libraries DESTINATION bide/lib)
install(DIRECTORY ${BIDE_PACKAGE_DIR}/lib/cmake ${BIDE_PACKAGE_DIR}/lib/include DESTINATION bide/lib)
install(FILES ${BIDE_PACKAGE_DIR}/lib/torch-version.txt DESTINATION bide/lib)
install(RUNTIME_DEPENDENCY_SET shared_libraries DESTINATION bide/lib PRE_INCLUDE_REGEXES "^libabsl" PRE_EXCLUDE_REGEXES ".")
