# Lets the installed targets run where the system's libstdc++ is older than the compiler's.
# tests/package/run.sh checks them against Debian's own.
if(ALLOT_SANITIZE OR NOT CMAKE_LIBRARY_ARCHITECTURE) # Only Debian's layout is packaged.
  return()
endif()

foreach(program IN LISTS installed_programs)
  target_link_options(${program} PRIVATE -static-libstdc++)
endforeach()

# Exceptions and allocations cross the library's boundary, so it must share the application's
# runtime. It links the system's libstdc++ first, and takes only the missing functions from the
# compiler's archive.
file(GLOB system_runtimes /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/libstdc++.so.6.*)
list(SORT system_runtimes COMPARE NATURAL)
list(POP_FRONT system_runtimes oldest_runtime) # Installing GCC may repoint libstdc++.so.6.
target_link_libraries(allot_agent PRIVATE ${oldest_runtime})
# <iostream> refers to this symbol, whose archive member would bring a second std::cout. Nothing
# calls it, and the library uses no standard stream.
target_link_options(allot_agent PRIVATE -static-libstdc++
                    LINKER:--defsym=_ZSt21ios_base_library_initv=0)

# The archive's std::to_chars needs this function, which Debian 12's libgcc_s lacks.
foreach(target IN LISTS installed_programs ITEMS allot_agent)
  target_link_options(${target} PRIVATE LINKER:--undefined=__extendbfsf2)
  target_link_libraries(${target} PRIVATE gcc)
endforeach()
