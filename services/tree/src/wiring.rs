//! Places that matter for how the user's folder is set up, whatever they are called: what its links
//! and git's settings send a tool to, git's own folders, and the deployment's home.
//!
//! Links are read and traced by name. No file of the folder is opened through one.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::hazards::{self, MAX_HOPS};
use crate::path::fold;
use crate::store::Store;
use crate::{Dir, Kind, Result, TreePath, git};

pub(crate) const IN_HOME: &str = "it is in this deployment's home, which no flag lets it change";
const WIRED: &str = "a link or git's `hooksPath` makes tools act on it";
const IN_REPOSITORY: &str = "it is in a folder that git takes for a repository";
/// Where hooks are kept by custom, besides git's own folder.
const HOOK_FOLDERS: [&str; 2] = [".githooks", ".husky"];

/// Links to take in place of what the disk has, by their place on the host.
type Links = BTreeMap<PathBuf, PathBuf>;

/// Every path that it keeps is absolute and [folded](fold).
pub(crate) struct Wiring {
    folder: PathBuf,
    home: Vec<PathBuf>,
    wired: BTreeSet<PathBuf>,
    /// Git runs hooks from the top of the folder itself.
    hooks_at_top: bool,
    /// The changed paths, and the folders above them.
    coming: BTreeSet<PathBuf>,
    repositories: HashMap<TreePath, bool>,
}

impl Wiring {
    /// Reads the folder as it is now and, for an apply, as it went in and as it would become.
    pub(crate) fn read(
        folder: &Path,
        home: &[&Path],
        versions: Option<(&Store, &Store)>,
    ) -> Result<Self> {
        let live = Links::new();
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
        let (folder, _) = trace(&absolute(folder), &live);
        let home = home.iter().flat_map(|path| {
            let (end, passed) = trace(&absolute(path), &live);
            // A link on the way to the home decides where the home is.
            let passed = passed.into_iter().filter(|link| link.starts_with(&folder));
            passed.chain([end]).map(|place| folded(&place))
        });
        let mut wiring = Self {
            home: home.collect(),
            folder,
            wired: BTreeSet::new(),
            hooks_at_top: false,
            coming: BTreeSet::new(),
            repositories: HashMap::new(),
        };
        let (mut starts, mut hooks) = wiring.starts();
        let mut views = vec![live];
        if let Some((baseline, changed)) = versions {
            if let Some(config) = baseline.get(&TreePath::parse(".git/config")?) {
                let named = git::hooks_paths(&baseline.read(&config)?);
                hooks.extend(named.iter().map(|path| wiring.folder.join(path)));
            }
            let files = baseline.index.files.iter();
            let links = files.filter(|(_, blob)| blob.is_some_and(|blob| blob.kind == Kind::Link));
            let acted_on = links.filter(|(path, _)| hazards::runs_later(path).is_some());
            starts.extend(acted_on.map(|(path, _)| wiring.folder.join(path.as_path())));
            views.extend([wiring.links(baseline)?, wiring.links(changed)?]);
            for path in changed.index.files.keys() {
                let place = wiring.place(path);
                wiring.coming.extend(place.ancestors().map(PathBuf::from));
            }
        }
        for links in &views {
            wiring.follow(starts.clone(), &hooks, links);
        }
        Ok(wiring)
    }

    pub(crate) fn is_in_home(&self, path: &TreePath) -> bool {
        let place = self.place(path);
        self.home.iter().any(|home| place.starts_with(home))
    }

    /// Why a file or link at this path could run on the host later, by its name or by its place.
    pub(crate) fn runs_later(&mut self, root: &Dir, path: &TreePath) -> Option<&'static str> {
        let place = self.place(path);
        let next = self.wired.range(place.clone()..).next();
        let is_wired = next.is_some_and(|wired| wired.starts_with(&place))
            || place.ancestors().any(|above| self.wired.contains(above))
            || (self.hooks_at_top && path.parent().is_root());
        let mut above = path.ancestors().chain([TreePath::ROOT]);
        let in_repository = above.any(|dir| self.is_repository(root, dir));
        hazards::runs_later(path)
            .or(in_repository.then_some(IN_REPOSITORY))
            .or(is_wired.then_some(WIRED))
    }

    fn is_repository(&mut self, root: &Dir, path: TreePath) -> bool {
        if let Some(&known) = self.repositories.get(&path) {
            return known;
        }
        let (dir, place) = (root.descend(&path), self.place(&path));
        let is_repository = git::is_repository(|name| {
            self.coming.contains(&place.join(fold(name)))
                || dir.as_ref().is_ok_and(|dir| dir.has(name))
        });
        self.repositories.insert(path, is_repository);
        is_repository
    }

    /// What tools look for in the folder as it is now, and the folders that git runs hooks from.
    fn starts(&self) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let is_acted_on = |place: &PathBuf| {
            let name = TreePath::parse(place.file_name().unwrap_or_default().as_bytes());
            name.is_ok_and(|name| hazards::runs_later(&name).is_some())
        };
        let mut starts: Vec<_> = entries(&self.folder).filter(is_acted_on).collect();
        let mut hooks = HOOK_FOLDERS.map(|name| self.folder.join(name)).to_vec();
        for own in git::folders(&self.folder) {
            for config in ["config", "config.worktree"].map(|name| own.join(name)) {
                let text = git::read_config(&trace(&config, &Links::new()).0);
                let named = git::hooks_paths(&text);
                hooks.extend(named.iter().map(|path| self.folder.join(path)));
                starts.push(config);
            }
            hooks.push(own.join("hooks"));
        }
        (starts, hooks)
    }

    /// Notes where each start leads, every link on the way, and where the links there lead in turn.
    fn follow(&mut self, mut starts: Vec<PathBuf>, hooks: &[PathBuf], links: &Links) {
        let top = folded(&self.folder);
        for folder in hooks {
            let (end, _) = trace(folder, links);
            self.hooks_at_top |= folded(&end) == top;
            starts.extend(entries(&end).filter(|entry| entry.is_symlink()));
            starts.push(folder.clone());
        }
        let mut seen = BTreeSet::new();
        let is_inside = |place: &PathBuf| place.starts_with(&top) && *place != top;
        while let Some(start) = starts.pop() {
            let (end, passed) = trace(&start, links);
            if is_inside(&folded(&end)) && seen.insert(end.clone()) {
                let within = links.range(end.clone()..).map(|(link, _)| link.clone());
                starts.extend(within.take_while(|link| link.starts_with(&end)));
            }
            let places = passed.iter().chain([&end]).map(|place| folded(place));
            self.wired.extend(places.filter(is_inside));
        }
    }

    fn links(&self, store: &Store) -> Result<Links> {
        let mut links = Links::new();
        for (path, blob) in &store.index.files {
            if let Some(link) = blob.filter(|blob| blob.kind == Kind::Link) {
                let to = OsStr::from_bytes(&store.read(&link)?).into();
                links.insert(self.folder.join(path.as_path()), to);
            }
        }
        Ok(links)
    }

    fn place(&self, path: &TreePath) -> PathBuf {
        folded(&self.folder.join(path.as_path()))
    }
}

/// Where an absolute path ends, whether or not anything is there, and the links that it passes.
fn trace(path: &Path, links: &Links) -> (PathBuf, Vec<PathBuf>) {
    let (mut reached, mut rest, mut passed) = (PathBuf::new(), path.to_owned(), Vec::new());
    loop {
        let mut names = rest.components();
        match names.next() {
            None => return (reached, passed),
            Some(Component::CurDir) => {}
            Some(Component::ParentDir) => drop(reached.pop()),
            Some(name) => reached.push(name),
        }
        rest = names.as_path().to_owned();
        let link = links.get(&reached).cloned();
        if passed.len() < MAX_HOPS
            && let Some(to) = link.or_else(|| fs::read_link(&reached).ok())
        {
            passed.push(reached.clone());
            reached.pop();
            rest = to.join(rest);
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let names = Dir::open(folder).and_then(|dir| dir.list());
    let names = names.unwrap_or_default().into_iter();
    names.map(|name| folder.join(OsStr::from_bytes(&name)))
}

fn folded(place: &Path) -> PathBuf {
    fold(&place.to_string_lossy()).into()
}
