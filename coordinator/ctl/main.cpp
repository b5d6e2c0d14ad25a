#include <exception>

#include "coordinator/ctl/arguments.h"
#include "coordinator/ctl/terminal.h"

int main(int argc, char** argv) {
  using namespace allot::ctl;
  try {
    const auto arguments = parse_arguments(argc, argv);
    const int code = arguments ? arguments->command(*arguments) : 0;
    flush_output();
    return code;
  } catch (const std::exception& error) {
    print_warning(error.what());
    return kExitFailure;
  }
}
