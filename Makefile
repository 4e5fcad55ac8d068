# A front to the CMake presets. Each target first installs what it lacks, and says so.
.PHONY: build configure demo test sanitize lint format pack clean

build: configure
	cmake --build --preset default

configure:
	@scripts/setup.sh
	@[ -f build/build.ninja ] || cmake --preset default

demo: configure
	cmake --build --preset driver
	build/bin/attnc compile examples/sliding_window.attn --arch sm_90 --head-dim 128 -o build/window.bundle
	build/bin/attnc show examples/sliding_window.attn --bind window=300
	build/bin/attnc check build/window.bundle --arch sm_90 --shape 1,2,1024,1024,128 --bind window=300

test: build
	ctest --preset default

sanitize: build
	cmake --build --preset sanitized
	ctest --preset sanitized

lint: build
	@scripts/setup.sh lint
	scripts/lint.sh

format:
	@scripts/setup.sh lint
	scripts/lint.sh --fix

pack: build
	scripts/pack.sh

clean:
	rm -rf build dist
