find_file(ALLOT_CHART_JS chart.min.js PATHS /usr/share/javascript/chart.js NO_DEFAULT_PATH
          DOC "Chart.js 3, which the dashboard embeds")
if(NOT EXISTS "${ALLOT_CHART_JS}")
  message(FATAL_ERROR "The dashboard needs Chart.js 3. Install Debian's libjs-chart.js, or set "
                      "-DALLOT_CHART_JS=/path/to/chart.min.js")
endif()

set(files index.html icon.svg style.css agents.js api.js budget.js dom.js editor.js format.js
          history.js key_status.js keys.js leases.js main.js overview.js routes.js traffic.js)
list(TRANSFORM files PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/page/)
configure_file(${ALLOT_CHART_JS} chart.min.js COPYONLY)
list(APPEND files ${CMAKE_CURRENT_BINARY_DIR}/chart.min.js)

add_custom_command(OUTPUT files.cpp DEPENDS embed.cmake ${files} VERBATIM
  COMMAND ${CMAKE_COMMAND} "-DFILES=${files}" -DOUTPUT=files.cpp
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake)

add_library(allot_coordinator_dashboard STATIC files.cpp)
