// Runs the folder that package.py wrote, with no Python, and compares the scores with Python's.
#include <ATen/ops/allclose.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

namespace {

// Each request is the model's inputs, and then the expected scores.
c10::IValue read_requests(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("expected package.py's file, got none at " + path.string());
  return torch::jit::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(file), {}));
}

bool replay(const std::filesystem::path& folder) {
  const auto requests = read_requests(folder / "requests.pt").toTuple();
  // It holds the cache's pages, and each call appends to them.
  torch::inductor::AOTIModelPackageLoader scorer(folder / "scorer.pt2");
  std::size_t matches = 0;
  for (const c10::IValue& request : requests->elements()) {
    std::vector<at::Tensor> inputs;
    for (const c10::IValue& value : request.toTupleRef().elements())
      inputs.push_back(value.toTensor());
    const at::Tensor expected = inputs.back();
    inputs.pop_back();
    matches += at::allclose(scorer.run(inputs).front(), expected, 0, 1e-3) ? 1 : 0;
  }
  std::cout << matches << " of " << requests->size() << " requests got Python's scores\n";
  return matches == requests->size();
}

}  // namespace

// NOLINTNEXTLINE(misc-const-correctness): the standard fixes this signature.
int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: replay <the folder from package.py>");
  return replay(argv[1]) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
