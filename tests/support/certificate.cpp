#include "tests/support/certificate.h"

#include <stdexcept>

#include "tests/support/process.h"

namespace allot::test {

Certificate make_certificate(const TempDir& directory, const std::string& name,
                             const std::string& hosts) {
  Certificate certificate{directory.get_path(name + ".crt"), directory.get_path(name + ".key")};
  const CommandResult result =
      run_command({"openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-days", "2", "-subj",
                   "/CN=allot-test", "-addext", "subjectAltName=" + hosts, "-out",
                   certificate.cert_file, "-keyout", certificate.key_file});
  if (result.status != 0) throw std::runtime_error("openssl failed: " + result.output);
  return certificate;
}

}  // namespace allot::test
