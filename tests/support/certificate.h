#pragma once

#include <string>

#include "tests/support/temp_dir.h"

namespace allot::test {

// Self-signed, so `cert_file` is also the CA file for its clients.
struct Certificate {
  std::string cert_file;
  std::string key_file;
};

// Creates or replaces NAME.crt and NAME.key. `hosts` is like "DNS:localhost,IP:127.0.0.1".
Certificate make_certificate(const TempDir& directory, const std::string& name,
                             const std::string& hosts);

}  // namespace allot::test
