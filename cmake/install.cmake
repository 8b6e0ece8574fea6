# What `cmake --install` installs. The scheduler looks for the other programs beside itself, so
# they share a folder, and the prefix can be moved.

include(GNUInstallDirs)

install(TARGETS cistern cistern-worker COMPONENT base)
install(DIRECTORY proto/cistern/v1 DESTINATION ${CMAKE_INSTALL_DATADIR}/cistern/proto/cistern
        COMPONENT base)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC COMPONENT base)
install(DIRECTORY docs TYPE DOC COMPONENT base)

if(CISTERN_HAS_CUDA)
  # A toolkit's libraries are seldom on the loader's path. LD_LIBRARY_PATH still comes first.
  set_target_properties(cistern-worker-cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS cistern-worker-cuda COMPONENT cuda)
endif()
