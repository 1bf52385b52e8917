# shellcheck shell=bash disable=SC2154 # The caller sets `bundle`.
# Points Open MPI, PMIx and hwloc at the bundle, away from the folders that were compiled into them.

export OPAL_PREFIX=$bundle OPAL_BINDIR=$bundle/bin OPAL_SYSCONFDIR=$bundle/etc
export OPAL_LIBDIR=$bundle/lib OPAL_PKGLIBDIR=$bundle/lib/openmpi
export OPAL_DATADIR=$bundle/share OPAL_PKGDATADIR=$bundle/share/openmpi
export PMIX_PREFIX=$bundle PMIX_INSTALL_PREFIX=$bundle PMIX_SYSCONFDIR=$bundle/etc
export PMIX_LIBDIR=$bundle/lib PMIX_PKGLIBDIR=$bundle/lib/pmix
export PMIX_DATADIR=$bundle/share PMIX_PKGDATADIR=$bundle/share/pmix
# The bundle has no plugins for hwloc, and the node's may be for another release.
export HWLOC_PLUGINS_PATH=$bundle/lib/hwloc
