#include "lowering/ptx/Backend.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"

namespace attnc {

std::string findPtxas() {
  if (std::optional<std::string> chosen = llvm::sys::Process::GetEnv("ATTNC_PTXAS"))
    return *chosen;
  std::string toolkit =
      llvm::sys::Process::GetEnv("CUDA_HOME").value_or("/usr/local/cuda") + "/bin";
  llvm::ErrorOr<std::string> found = llvm::sys::findProgramByName("ptxas");
  if (!found)
    found = llvm::sys::findProgramByName("ptxas", {toolkit});
  return found ? *found : "";
}

std::string assemble(const std::string &ptx, int32_t arch, bool portable) {
  std::string ptxas = findPtxas();
  llvm::SmallString<128> input, output;
  if (ptxas.empty() || llvm::sys::fs::createTemporaryFile("attnc", "ptx", input))
    return {};
  llvm::FileRemover removeInput(input);
  if (llvm::sys::fs::createTemporaryFile("attnc", "cubin", output))
    return {};
  llvm::FileRemover removeOutput(output);
  if (llvm::sys::writeFileWithEncoding(input, ptx))
    return {};

  std::string target = "-arch=sm_" + std::to_string(arch) + (portable ? "" : "a");
  llvm::StringRef nowhere = "";
  if (llvm::sys::ExecuteAndWait(ptxas, {ptxas, target, input, "-o", output}, std::nullopt,
                                {nowhere, nowhere, nowhere}) != 0)
    return {};
  auto cubin = llvm::MemoryBuffer::getFile(output);
  return cubin ? (*cubin)->getBuffer().str() : "";
}

} // namespace attnc
